"""Finds the nodes whose optional inputs arrive after a stream has computed them."""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nnet3c.compiler.dependencies import Dependencies, find_dependencies
from nnet3c.compiler.loop_detection import extrapolate_times
from nnet3c.compiler.requests import create_looped_requests
from nnet3c.compiler.streaming import StreamPlan
from nnet3c.compiler.timeline import NEVER, Timeline, format_node_names
from nnet3c.compiler.times import InPhase
from nnet3c.errors import Error
from nnet3c.network.conventions import IVECTOR


def find_plan_dependencies(plan: StreamPlan) -> Dependencies:
    # Far pooling need only extend past one chunk to show its effect.
    lookahead = plan.frames_per_chunk + plan.context.left + plan.context.right
    return find_dependencies(plan.network, plan.requests[0].outputs, lookahead)


def find_chunk_dependent_nodes(plan: StreamPlan) -> list[str]:
    """Returns the vertices that skip an optional input which a later chunk makes computable."""
    dependencies = find_plan_dependencies(plan)
    guards = [
        (name, guard)
        for name, uses in dependencies.uses.items()
        for _, time_map in uses
        for guard in time_map.guards
        if not isinstance(guard.condition, InPhase)
    ]
    if not guards:
        return []
    first, second, _ = plan.requests
    shift = plan.frames_per_chunk
    max_offset = dependencies.max_path_offset + max([0, *dependencies.fixed_times])
    chunk_count = (max_offset + dependencies.period) // shift + 3
    outputs = extrapolate_times(first.outputs, second.outputs, shift, chunk_count)
    outputs = {dependencies.outputs[name]: times for name, times in outputs.items()}
    # Twice as much input is supplied, to find the frames that arrive too late.
    inputs = extrapolate_times(first.inputs, second.inputs, shift, 2 * chunk_count)
    timeline = Timeline(dependencies, inputs, outputs)
    timeline.required = timeline.create_table(dependencies.vertices, outputs)
    timeline.propagate_demand(timeline.required, dependencies.uses, dependencies.sccs)
    names: list[str] = []
    for name, guard in guards:
        if name not in names[-1:]:
            indexes = np.flatnonzero(timeline.required[name] != NEVER)
            computable_chunks = timeline.find_first_chunk(guard.condition, indexes)
            if np.any(
                (computable_chunks > timeline.required[name][indexes])
                & (computable_chunks != NEVER)
            ):
                names.append(name)
    return names


def find_optional_future_nodes(plan: StreamPlan) -> list[str]:
    """Returns the chunk-dependent vertices for one-row chunks, as an utterance can end anywhere."""
    first = plan.requests[0]
    stride = plan.length.stride
    inputs = [name for name in first.inputs if name != IVECTOR]
    times = first.inputs[inputs[0]]
    context = -int(times[0]), int(times[-1]) + 1 - plan.frames_per_chunk
    requests = create_looped_requests(
        plan.network, stride, stride, stride, *context, inputs=inputs, outputs=list(first.outputs)
    )
    return find_chunk_dependent_nodes(replace(plan, requests=requests, frames_per_chunk=stride))


def warn_of_optional_future(plan: StreamPlan) -> None:
    """Logs a warning if the looped result of `plan` differs from the whole-utterance result."""
    names: list[str] = []
    if not plan.network.conventions.lengths:
        with suppress(Error):  # A limit of this analysis must not reject a network that compiled.
            names = find_optional_future_nodes(plan)
    if names:
        logging.getLogger("nnet3c").warning(
            "The looped computation omits optional future frames in "
            f"{format_node_names(names)}, so its "
            "result differs from nnet3-compute's. For files, set mode (--mode) to 'whole' for "
            "the whole-utterance result, or to 'chunked' for nnet3-compute's independent chunks. "
            "'looped' keeps this result without the warning."
        )
