"""The steady state of a network as an ONNX model with its state as inputs and outputs.

General engines get the benefit of every optimisation that nnet3c's compiler makes, and recompute
nothing. Only what the benchmark networks use is translated.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnet3c.compiler import Program
from nnet3c.compiler.instructions import Access, Instruction, Operand
from nnet3c.network import expressions as ex

OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "max": "Max", "tanh": "Tanh"}


class Exporter:
    """Exports the steady state of a Program.

    A value is [stream, time, column] or, if it has a height, [stream, filter, time, height]. With
    `convolve`, every MatMul is a Conv, and every value has a height of at least 1.
    """

    def __init__(self, program: Program, stream_count: int, convolve: bool) -> None:
        (self.chunk,) = program.steady_state
        self.program = program
        self.stream_count = stream_count
        self.convolve = convolve
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []
        self.states: list[tuple[str, str]] = []
        self.segments: dict[str, list[tuple[list[int], str]]] = defaultdict(list)
        self.layouts: dict[str, tuple[int, int]] = {}
        self._tensor_names: dict[object, str] = {}

    def add_node(self, op_type: str, *inputs: str, **attributes) -> str:
        key = op_type, inputs, repr(attributes)
        if key not in self._tensor_names:
            self._tensor_names[key] = f"t{len(self.nodes)}"
            self.nodes.append(
                helper.make_node(op_type, inputs, [self._tensor_names[key]], **attributes)
            )
        return self._tensor_names[key]

    def add_constant(self, values, dtype=np.float32) -> str:
        array = np.ascontiguousarray(values, dtype)
        key = array.shape, array.tobytes()
        if key not in self._tensor_names:
            self._tensor_names[key] = f"c{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._tensor_names[key]))
        return self._tensor_names[key]

    def add_slice(self, x: str, axis: int, start: int, end: int, step: int = 1) -> str:
        return self.add_node(
            "Slice", x, *(self.add_constant([n], np.int64) for n in (start, end, axis, step))
        )

    def declare_port(self, ports: list, name: str, rows: int, dim: int, height: int) -> None:
        shape = (
            [self.stream_count, dim // height, rows, height]
            if height
            else [self.stream_count, rows, dim]
        )
        ports.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))

    def convert_layout(self, x: str, dim: int, height: int, target_height: int) -> str:
        if height == target_height:
            return x
        x = self.add_node("Transpose", x, perm=[0, 2, 3, 1]) if height else x
        shape = [
            self.stream_count,
            -1,
            *([target_height, dim // target_height] if target_height else [dim]),
        ]
        x = self.add_node("Reshape", x, self.add_constant(shape, np.int64))
        return self.add_node("Transpose", x, perm=[0, 3, 1, 2]) if target_height else x

    def read_rows(self, value: str, times: list[int], height: int) -> str:
        dim, stored_height = self.layouts[value]
        axis = 2 if stored_height else 1
        segments = [segment for segment in self.segments[value] if set(segment[0]) & set(times)]
        stored_times = [t for segment_times, _ in segments for t in segment_times]
        x = (
            self.add_node("Concat", *(x for _, x in segments), axis=axis)
            if segments[1:]
            else segments[0][1]
        )
        index = [stored_times.index(t) for t in times]
        steps = set(np.diff(index).tolist()) or {1}
        if len(steps) > 1 or 0 in steps:
            x = self.add_node("Gather", x, self.add_constant(index, np.int64), axis=axis)
        elif len(index) < len(stored_times):
            x = self.add_slice(x, axis, index[0], index[-1] + 1, steps.pop())
        return self.convert_layout(x, dim, stored_height, height)

    def read_access(self, access: Access, height: int, times: list[int] | None = None) -> str:
        x = self.read_rows(access.value, times or access.times[:, 0].tolist(), height)
        if height > 1 or access.width == self.layouts[access.value][0]:
            return x
        start = int(access.columns[0])
        return self.add_slice(x, 1 if height else 2, start, start + access.width)

    def export_matmul(self, matmul: ex.MatMul, taps: list[Access], height: int) -> str:
        if not height or len(set(np.diff(taps[0].times.max(axis=1)))) > 1:
            x = [self.read_access(tap, height) for tap in taps]
            matrix = np.hstack(matmul.weights)
            taps_input = self.add_node("Concat", *x, axis=1 if height else 2) if x[1:] else x[0]
            if height:  # A strided convolution cannot read unevenly spaced frames.
                return self.add_node(
                    "Conv", taps_input, self.add_constant(matrix[:, :, None, None])
                )
            return self.add_node("MatMul", taps_input, self.add_constant(matrix.T))
        # The taps are [time offset][height offset], equally spaced, with a padding of one height.
        starts = sorted({int(tap.times.max(axis=1)[0]) for tap in taps})
        times = sorted({int(t) for tap in taps for t in tap.times.max(axis=1)})
        weights = np.stack(matmul.weights, -1).reshape(matmul.width, taps[0].width, len(starts), -1)
        first = [times.index(int(t)) for t in taps[0].times.max(axis=1)[:2]]
        stride = first[1] - first[0] if first[1:] else 1
        dilation = times.index(starts[1]) if starts[1:] else 1
        height_in = self.layouts[taps[0].value][0] // taps[0].width if height > 1 else 1
        x, pad = self.read_access(taps[0], height_in, times), int(height > 1)
        shape = {"strides": [stride, height_in // height], "dilations": [dilation, 1]}
        return self.add_node("Conv", x, self.add_constant(weights), pads=[0, pad, 0, pad], **shape)

    def export_expression(self, expr: ex.Expr, reads: tuple[Access, ...], height: int) -> str:
        def export_argument(arg: ex.Expr) -> str:
            return self.export_expression(arg, reads, height)

        match expr:
            case Operand():
                return self.read_access(reads[expr.index], height)
            case ex.Constant():
                return self.add_constant(expr.values.reshape(-1, 1, 1) if height else expr.values)
            case ex.MatMul():
                return self.export_matmul(expr, [reads[tap.index] for tap in expr.args], height)
            case ex.Apply(function="max", args=(x, ex.Constant())) if not expr.args[1].values.any():
                return self.add_node("Relu", export_argument(x))
            case ex.Apply(
                function="div", args=(_, ex.Apply(args=(ex.Apply(function="exp") as e, _)))
            ):
                argument, minus_one = e.args[0].args
                assert minus_one.values.tolist() == [-1]
                return self.add_node("Sigmoid", export_argument(argument))
        return self.add_node(OPERATORS[expr.function], *map(export_argument, expr.args))

    def get_height(self, instruction: Instruction) -> int:
        return heights if (heights := len(instruction.out.columns)) > 1 else int(self.convolve)

    def serialize_model(self) -> bytes:
        kernels, shift = self.program.kernels, self.program.loop_frames
        instructions = [
            instruction
            for instruction in self.chunk.instructions
            if not kernels[instruction.kernel].is_carry
        ]
        written_times, read_times = defaultdict(set), defaultdict(set)
        for name, port in self.chunk.inputs.items():
            self.layouts[name], written_times[name] = (port.dim, 0), set(port.times.tolist())
        for instruction in instructions:
            out = instruction.out
            self.layouts[out.value] = len(out.columns) * out.width, self.get_height(instruction)
            written_times[out.value].update(out.times[:, 0].tolist())
            for read in instruction.reads:
                read_times[read.value].update(read.times[read.spaces != 0].tolist())
        for name, times in read_times.items():
            if state_times := sorted(
                {t for u in times for t in range(u, min(written_times[name]), shift)}
            ):
                self.declare_port(self.inputs, f"old:{name}", len(state_times), *self.layouts[name])
                self.segments[name].append((state_times, f"old:{name}"))
                self.states.append((f"old:{name}", f"new:{name}"))
        for name, port in self.chunk.inputs.items():
            self.declare_port(self.inputs, name, len(port.times), port.dim, 0)
            self.segments[name].append((port.times.tolist(), name))
        for instruction in instructions:
            x = self.export_expression(
                kernels[instruction.kernel].expr, instruction.reads, self.get_height(instruction)
            )
            self.segments[instruction.out.value].append((instruction.out.times[:, 0].tolist(), x))

        def add_output(name: str, value: str, times: list[int], height: int) -> None:
            self.nodes.append(
                helper.make_node("Identity", [self.read_rows(value, times, height)], [name])
            )
            self.declare_port(self.outputs, name, len(times), self.layouts[value][0], height)

        add_output("output", "output", self.chunk.outputs["output"].times.tolist(), 0)
        for _, next_state in self.states:
            value = next_state.removeprefix("new:")
            add_output(
                next_state,
                value,
                [t + shift for t in self.segments[value][0][0]],
                self.layouts[value][1],
            )
        graph = helper.make_graph(self.nodes, "chunk", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
