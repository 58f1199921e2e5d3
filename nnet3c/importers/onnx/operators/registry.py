"""The table of converters, keyed by ONNX operator type."""

from collections.abc import Callable, Sequence

from nnet3c.importers.onnx.operation import Operation, Result

type Converter = Callable[[Operation], Result | Sequence[Result]]
OPERATORS: dict[str, Converter] = {}


def register_operator(*op_types: str) -> Callable[[Converter], Converter]:
    """Returns a decorator that registers a converter for `op_types` on streamed tensors."""

    def register_converter(function: Converter) -> Converter:
        OPERATORS.update(dict.fromkeys(op_types, function))
        return function

    return register_converter
