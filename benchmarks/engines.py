"""ONNX Runtime and OpenVINO on one thread in float32, each in its fastest configuration."""

import itertools
import sys
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.onnx_export import Exporter
from benchmarks.timing import measure_median_seconds
from nnet3c.compiler import Program
from nnet3c.runtime.backends.numpy import NumpyBackend
from nnet3c.runtime.memory import Slab

sys.modules["openvino_telemetry"] = None  # Without it OpenVINO sends no usage statistics.

import onnxruntime  # noqa: E402
import openvino  # noqa: E402
from openvino.passes import MakeStateful, Manager  # noqa: E402

CHECKED_ITERATION_COUNT = 6
type Step = Callable[[], np.ndarray]
type States = list[tuple[str, str]]
type Inputs = dict[str, np.ndarray]


def _allocate_buffers(
    shapes: dict[str, list[int]], states: States, inputs: Inputs
) -> Iterator[Inputs]:
    """Yields the named buffers for even and odd chunks. Double buffering avoids state copies."""
    shared = {**inputs, "output": np.zeros(shapes["output"], np.float32)}
    pairs = [np.zeros((2, *shapes[input_name]), np.float32) for input_name, _ in states]
    for parity in (0, 1):
        input_name = {name: pair[parity] for (name, _), pair in zip(states, pairs)}
        yield (
            shared | input_name | {name: pair[1 - parity] for (_, name), pair in zip(states, pairs)}
        )


def _create_alternating_step(calls: list[Callable[[], object]], output: np.ndarray) -> Step:
    call_cycle = itertools.cycle(calls)

    def run_step() -> np.ndarray:
        next(call_cycle)()
        return output

    return run_step


def create_onnx_runtime_steps(model: bytes, states: States, inputs: Inputs) -> Iterator[Step]:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    shapes = {port.name: port.shape for port in (*session.get_inputs(), *session.get_outputs())}
    calls = []
    for arrays in _allocate_buffers(shapes, states, inputs):
        binding = session.io_binding()
        for ports, bind in (
            (session.get_inputs(), binding.bind_input),
            (session.get_outputs(), binding.bind_output),
        ):
            for port in ports:
                bind(port.name, "cpu", 0, np.float32, port.shape, arrays[port.name].ctypes.data)
        calls.append(
            lambda binding=binding, _retained_arrays=arrays: session.run_with_iobinding(binding)
        )
    yield _create_alternating_step(calls, arrays["output"])


def create_openvino_steps(model: bytes, states: States, inputs: Inputs) -> Iterator[Step]:
    core = openvino.Core()
    # On processors with bfloat16, OpenVINO would otherwise use that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1}
    for is_stateful in (False, True):
        network = core.read_model(model, b"")
        if is_stateful:
            manager = Manager()
            manager.register_pass(MakeStateful(dict(states)))
            manager.run_passes(network)
        compiled_model = core.compile_model(network, "CPU", settings)
        ports = [*compiled_model.inputs, *compiled_model.outputs]
        shapes = {name: list(port.shape) for port in ports for name in port.names}
        calls = []
        for arrays in _allocate_buffers(shapes, [] if is_stateful else states, inputs):
            if not (is_stateful and calls):
                request = compiled_model.create_infer_request()
                for port in ports:
                    array = arrays[next(name for name in port.names if name in arrays)]
                    request.set_tensor(port, openvino.Tensor(array, shared_memory=True))
                calls.append(
                    lambda request=request, _retained_arrays=arrays: request.infer(
                        share_outputs=True
                    )
                )
        yield _create_alternating_step(calls, arrays["output"])


ENGINES = {"ONNX Runtime": create_onnx_runtime_steps, "OpenVINO": create_openvino_steps}


def _compute_expected_output(program: Program, inputs: Inputs) -> np.ndarray:
    """Returns the first stream's output after CHECKED_ITERATION_COUNT chunks from zero state."""
    (chunk,) = program.steady_state
    backend = NumpyBackend(program)
    slab = Slab(program.slot_size, np.float32)
    out = np.empty(chunk.output_size, np.float32)
    (slot,) = slab.add_slots(1)
    for name, port in chunk.inputs.items():
        slot[port.offset : port.end] = inputs[name][0].ravel()
    zero = np.zeros(1, np.int64)
    for iteration in range(CHECKED_ITERATION_COUNT):
        backend.run_slots(program.loop_start, slab, zero, zero + iteration, out, zero)
    return out


def find_fastest_steps(program: Program, inputs: Inputs) -> dict[str, Step]:
    """Returns each engine's fastest step function. Exits if one's output differs from nnet3c's."""
    expected = _compute_expected_output(program, inputs)
    instructions = program.steady_state[0].instructions
    is_recurrent = len(instructions) > len({(i.kernel, i.out.value) for i in instructions})
    best: dict[str, tuple[float, Step]] = {}
    for convolve in (False,) if is_recurrent else (False, True):
        exporter = Exporter(program, len(inputs["input"]), convolve)
        model = exporter.serialize_model()
        for name, create_steps in ENGINES.items():
            for step in create_steps(model, exporter.states, inputs):
                for _ in range(CHECKED_ITERATION_COUNT):
                    actual = step()[0].ravel()
                error = np.abs(actual - expected).max() / np.abs(expected).max()
                if not error < 1e-4:
                    sys.exit(f"{name} differs from nnet3c by {error:.1e}; expected below 1e-4.")
                seconds = measure_median_seconds(step, 0.15)
                if name not in best or seconds < best[name][0]:
                    best[name] = seconds, step
    return {name: step for name, (_, step) in best.items()}
