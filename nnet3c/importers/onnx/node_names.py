"""Derives unique, valid node names from the names of ONNX tensors."""

import re
from collections import Counter
from collections.abc import Sequence

from nnet3c.network.conventions import IVECTOR, VALIDITY_MASK


def to_printable(name: str | bytes) -> str:
    """Returns `name` truncated, with unprintable characters replaced.

    Protobuf returns bytes for a name that is not UTF-8.
    """
    text = name.decode(errors="replace") if isinstance(name, bytes) else name
    return "".join(character if character.isprintable() else "_" for character in text[:200])


class NodeNames:
    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._node_names = {inputs[0]: "input"} if len(inputs) == 1 else {}
        self._used_names = {IVECTOR, VALIDITY_MASK, "", "output", *self._node_names.values()}
        self._counts: Counter[str] = Counter()
        for tensor_name in inputs:
            self.get_name(tensor_name)
        self.outputs = {tensor_name: self._reserve_name(tensor_name) for tensor_name in outputs[1:]}
        """Node name of each output after the first.

        No node may read an output node, so its tensor has a second name.
        """

    def _reserve_name(self, tensor_name: str) -> str:
        name = re.sub(r"[:\[~]", "_", to_printable(tensor_name))
        if name in self._used_names:
            name = self.generate_name(name)
        self._used_names.add(name)
        return name

    def get_name(self, tensor_name: str) -> str:
        if tensor_name not in self._node_names:
            self._node_names[tensor_name] = self._reserve_name(tensor_name)
        return self._node_names[tensor_name]

    def generate_name(self, prefix: str) -> str:
        """Returns a new name for a node that corresponds to no tensor of the model."""
        self._counts[prefix] += 1
        return f"{prefix}~{self._counts[prefix]}"
