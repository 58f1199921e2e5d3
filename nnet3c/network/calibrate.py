"""Estimates batch-norm statistics that keep a randomly initialised network's activations near 1.

Random frames pass through the network once, node by node. Time offsets wrap around and recurrences
read zeros. That only approximates the network, which is sufficient for statistics.
"""

from dataclasses import replace

import numpy as np

from nnet3c.arrays import Floats
from nnet3c.network import descriptors as de
from nnet3c.network.components import Component
from nnet3c.network.evaluate import evaluate_expression
from nnet3c.network.expressions import Leaf
from nnet3c.network.network import ComponentNode, DimRangeNode, InputNode, Network
from nnet3c.network.rows import ZEROS, Rows, Slice, sort_stages

MIN_FRAME_COUNT = 16
MAX_FRAME_COUNT = 128
MAX_STORED_FLOATS = 2**25
MAX_VALUE_COUNT = 2**28
"""The work limit of one calibration. Batch norms beyond it keep neutral statistics."""


def calibrate_batch_norms(network: Network, rng: np.random.Generator) -> Network:
    """Returns `network` with statistics for each batch norm that has none, from frames of `rng`."""
    components = dict(network.components)
    batch_norm_nodes = [
        name
        for name, node in network.nodes.items()
        if isinstance(node, ComponentNode) and _needs_calibration(components[node.component])
    ]
    order = network.sort_dependencies(batch_norm_nodes)
    last_reader = {source: name for name in order for source in network.get_sources(name)}
    total_dim = sum(network.dims[name] for name in order)
    frame_count = int(
        np.clip(MAX_STORED_FLOATS // (total_dim + 1), MIN_FRAME_COUNT, MAX_FRAME_COUNT)
    )
    values: dict[str, Floats] = {}

    def get_node_value(name: str) -> Floats:
        if isinstance(node := network.nodes[name], DimRangeNode):
            return get_node_value(node.source)[:, node.offset : node.offset + node.dim]
        return values.get(name, np.zeros((frame_count, network.dims[name]), np.float32))

    def evaluate_descriptor(descriptor: de.Descriptor) -> Floats:
        args = [evaluate_descriptor(arg) for arg in descriptor.args]
        match descriptor:
            case de.NodeName():
                return get_node_value(descriptor.name)
            case de.Const():
                return np.full((frame_count, descriptor.dim), descriptor.value, np.float32)
            case de.Scale():
                return args[0] * descriptor.scale
            case de.Offset():
                return np.roll(args[0], -descriptor.t, axis=0)
            case de.Sum():
                return np.asarray(sum(args))
            case de.Append():
                return np.hstack(args)
        return args[0]

    value_count = 0
    with np.errstate(all="ignore"):
        for name in order:
            node = network.nodes[name]
            value_count += frame_count * _estimate_row_work(network, name, frame_count)
            if value_count > MAX_VALUE_COUNT:
                break
            if isinstance(node, InputNode):
                values[name] = rng.standard_normal((frame_count, node.dim), np.float32)
            elif isinstance(node, ComponentNode):
                new_component, values[name] = _calibrate_component(
                    components[node.component], evaluate_descriptor(node.input)
                )
                components[node.component] = new_component
            elif isinstance(node, DimRangeNode):
                last_reader.pop(node.source, None)  # The source stays live through this range.
            for source in network.get_sources(name):
                if last_reader.get(source) == name:
                    values.pop(source, None)
    return replace(network, components=components)


def _estimate_row_work(network: Network, name: str, frame_count: int) -> int:
    """Returns the number of values that node `name` gathers and computes for one row."""
    node = network.nodes[name]
    value_count = network.dims[name]
    if isinstance(node, ComponentNode):
        formula = network.components[node.component].formula
        for term in de.get_terms(node.input):
            value_count += de.get_term_dim(term, network.dims) * sum(1 for _ in de.walk(term))
        # A window that is longer than the frames reads each of them once.
        repeat_count = max(1, len(formula.dependencies.any_of_offsets) // frame_count)
        value_count += formula.row_value_count // repeat_count + formula.weight_count // 100
    return value_count


def _needs_calibration(component: Component) -> bool:
    nested_components = component.get("NumComponents", ())
    return _lacks_statistics(component) or any(map(_needs_calibration, nested_components))


def _lacks_statistics(component: Component) -> bool:
    return component.type == "BatchNorm" and component["Count"] == 0


def _calibrate_component(component: Component, x: Floats) -> tuple[Component, Floats]:
    """Returns `component` with batch-norm statistics estimated from input `x`, and its output."""
    if component.type == "Composite":
        nested_components = []
        for nested_component in component["NumComponents"]:
            nested_component, x = _calibrate_component(nested_component, x)
            nested_components.append(nested_component)
        return replace(
            component, fields={**component.fields, "NumComponents": tuple(nested_components)}
        ), x
    if _lacks_statistics(component):
        blocks = np.nan_to_num(x.reshape(-1, component["BlockDim"]))
        variance = blocks.var(axis=0)
        # A unit with almost no variance on these frames must not get a very large scale.
        variance = np.maximum(variance, 0.25 * variance.mean())
        statistics = {"Count": float(len(x)), "StatsMean": blocks.mean(0), "StatsVar": variance}
        component = replace(component, fields={**component.fields, **statistics})
    return component, _evaluate_component(component, x)


def _evaluate_component(component: Component, x: Floats) -> Floats:
    """Returns the output of `component` for the frames `x`, with time offsets wrapped around."""
    formula = component.formula
    stage_values: dict[Rows | None, Floats] = {formula.input: x}

    def load_slice(leaf: Leaf) -> Floats:
        assert isinstance(leaf, Slice)
        windows = np.lib.stride_tricks.sliding_window_view(
            stage_values[leaf.source], leaf.width, axis=1
        )
        if formula.dependencies.any_of_offsets and len(leaf.shifts) > len(x):
            # The window is summed and wraps around, so it is a weighted sum of the frames.
            counts = np.bincount(leaf.shifts % len(x), minlength=len(x)).astype(np.float32)
            weights = np.array([np.roll(counts, t) for t in range(len(x))])
            return np.asarray(weights @ windows[:, leaf.starts[0]])[:, None]
        times = (np.arange(len(x))[:, None] + leaf.shifts) % len(x)
        leaf_values: Floats = windows[times, leaf.starts] * (leaf.starts != ZEROS)[:, None]
        return leaf_values

    for rows in sort_stages(formula.output):
        stage_values[rows] = np.zeros((len(x), rows.dim), np.float32)
        for segment in rows.segments:
            stage_values[rows][:, segment.starts[:, None] + np.arange(segment.width)] = (
                evaluate_expression(segment.expr, load_slice)
            )
    return stage_values[formula.output][:, : formula.output_dim]
