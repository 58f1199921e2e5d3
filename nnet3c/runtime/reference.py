"""Checks a model's results against the unoptimised program, interpreted in float64."""

import bisect
from dataclasses import replace
from functools import cache, partial

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.compiler import check_program
from nnet3c.compiler.offline import validate_mode
from nnet3c.compiler.optional_future import warn_of_optional_future
from nnet3c.compiler.streaming import StreamOptions, plan_stream
from nnet3c.errors import Error
from nnet3c.network import ComponentNode, Network
from nnet3c.runtime.backends.numpy import NumpyBackend
from nnet3c.runtime.inputs import Utterance
from nnet3c.runtime.layout import Layout
from nnet3c.runtime.model import ExecutionOptions, Model
from nnet3c.runtime.offline import OfflineModel

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "int8": 0.25}


def compute_relative_difference(actual: Floats, expected: Floats) -> float:
    """Returns max(abs(actual - expected)) / max(1, abs(expected)). NaN equals only NaN."""
    with np.errstate(all="ignore"):
        is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.nan_to_num(
            np.where(is_equal, 0, np.abs(actual - expected)), nan=np.inf, posinf=np.inf
        )
    return float(errors.max(initial=0) / np.abs(expected[np.isfinite(expected)]).max(initial=1))


class CheckedModel:
    """Runs a single-output model, and raises an Error if it differs from the reference."""

    def __init__(
        self, network: Network, options: StreamOptions, execution: ExecutionOptions
    ) -> None:
        self._network, self._options, self._execution = network, options, execution
        self.max_difference = 0.0
        validate_mode(network, options)
        self.model, self._reference = self._compile_models(options, should_verify=True)

    def _compile_models(self, options: StreamOptions, should_verify: bool) -> tuple[Model, Model]:
        if options.mode in ("chunked", "whole"):
            create_backend = partial(NumpyBackend, dtype=np.float64)
            offline = OfflineModel.from_network(
                self._network, options, (), create_backend, create_backend
            )
            return self._execution.compile_model(self._network, options), offline
        plan = plan_stream(self._network, options)
        if should_verify and options.mode is None:
            warn_of_optional_future(plan)
        optimized_model, reference_model = (
            plan.compile(self._execution.passes, should_verify),
            plan.compile(passes=()),
        )
        check_program(reference_model)
        model = Model(
            Layout.from_program(optimized_model, plan),
            self._execution.create_backend(optimized_model),
        )
        reference = Model(
            Layout.from_program(reference_model, plan),
            NumpyBackend(reference_model, dtype=np.float64),
        )
        return model, reference

    def run(self, utterance: Utterance) -> Floats:
        tolerance = TOLERANCES[self._execution.precision]
        actual = self.model.run_many([utterance])[0]
        error = compute_relative_difference(actual, self._reference.run_many([utterance])[0])
        self.max_difference = max(self.max_difference, error)
        if error <= tolerance:
            return np.asarray(actual)
        node, error = self._find_first_mismatch(utterance, tolerance, error)
        raise Error(
            f"The node's output differs from the float64 reference by {error:.2g}; expected at "
            f"most {tolerance:g}. No earlier node was found to differ.",
            "Find the cause with --backend numpy, --precision float32 and --without PASS. "
            "If the node does not amplify rounding errors, the cause is a bug in nnet3c.",
            f"node {node}",
        )

    def _compute_node_error(self, utterance: Utterance, node: str) -> float:
        options = replace(
            self._options, outputs=(node,), acoustic_scale=1.0, use_priors=False, apply_exp=False
        )
        try:
            models = self._compile_models(options, should_verify=False)
        except Error:  # A node that is defined at only some time indexes cannot be an output.
            return 0.0
        return compute_relative_difference(*(model.run_many([utterance])[0] for model in models))

    def _find_first_mismatch(
        self, utterance: Utterance, tolerance: float, output_error: float
    ) -> tuple[str, float]:
        """Returns the earliest node found whose error exceeds `tolerance`, and that error."""
        network = self._network
        compute_error = cache(partial(self._compute_node_error, utterance))
        (node,) = self._options.outputs
        error = output_error
        candidates = [
            name
            for name in network.sort_dependencies([node])
            if isinstance(network.nodes[name], ComponentNode)
        ]
        # Bisection finds a node that differs, and then repeats on that node's ancestors.
        while True:
            index = bisect.bisect(
                candidates, False, key=lambda name: compute_error(name) > tolerance
            )
            if index == len(candidates):
                return node, error
            node = candidates[index]
            error = compute_error(node)
            ancestors = set(network.sort_dependencies([node]))
            candidates = [name for name in candidates[:index] if name in ancestors]
