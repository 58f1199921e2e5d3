"""Parses an ONNX file, checks its opset and inlines its functions."""

from functools import cache
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from nnet3c import limits
from nnet3c.errors import Error
from nnet3c.importers.onnx.constant_folding import format_exception
from nnet3c.importers.onnx.graph_converter import (
    STANDARD_DOMAINS,
    iterate_nested_nodes,
)

MIN_OPSET = 7
"""Earlier opsets do not use NumPy's broadcasting rules."""


def parse_model(data: bytes) -> tuple[onnx.GraphProto, int]:
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    opset = next(
        (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), None
    )
    if opset is None or not model.graph.output:
        raise Error("The file is not an ONNX model, or is corrupt.", "Copy or export it again.")
    max_opset = onnx.defs.onnx_opset_version()
    if not MIN_OPSET <= opset <= max_opset:
        remedy = "Export the model with a supported opset, or upgrade onnx."
        raise Error(f"The opset is {opset}; expected {MIN_OPSET} to {max_opset}.", remedy)
    return (_inline_functions(model) if model.functions else model).graph, opset


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    functions = {
        (function.domain, function.name, function.overload): function
        for function in model.functions
    }

    @cache
    def compute_inlined_size(key: tuple[str, str, str] | None, depth: int) -> int:
        """Returns the size in bytes of function `key` after inlining; None is the graph."""
        limits.MAX_NESTING_DEPTH.check(depth)
        nodes = functions[key].node if key else model.graph.node
        calls = (
            call
            for node in iterate_nested_nodes(nodes)
            if (call := (node.domain, node.op_type, node.overload)) in functions
        )
        return (functions[key].ByteSize() if key else 0) + sum(
            compute_inlined_size(call, depth + 1) for call in calls
        )

    limits.MAX_INLINED_BYTES.check(compute_inlined_size(None, 0))
    try:
        return onnx.inliner.inline_local_functions(model)
    except Exception as error:  # The C++ bindings raise many exception types.
        raise Error(
            f"The model's functions cannot be inlined: {format_exception(error)}",
            "Export it again.",
        ) from None


def list_external_files(graph: onnx.GraphProto, directory: Path) -> tuple[str, ...]:
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    return tuple({f"{directory}/{entry.value}" for entry in entries if entry.key == "location"})
