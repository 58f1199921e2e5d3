"""Shortens the prologue by starting each stream from a zero-initialised slot.

An optional read of the past is absent until its source has a first frame, so a delay of 512 frames
would need 512 frames of prologue. An unwritten row holds zeros, which is also the result of an
absent read. Early chunks can therefore perform the same reads as later ones, and join the loop.
"""

from dataclasses import replace

import numpy as np

from nnet3c.compiler.loop_detection import Loop, UnrolledChunks, find_loop_start
from nnet3c.compiler.timeline import ABSENT, NEVER, Table


def start_from_zeros(unrolled: UnrolledChunks, loop: Loop) -> tuple[UnrolledChunks, Loop]:
    """Returns `unrolled` and `loop` with an earlier loop start, or unchanged if there is none.

    Outputs are bit-identical.
    """
    redirected_chunks = replace(unrolled, sources=_redirect_absent_reads(unrolled, loop, 0))
    start = find_loop_start(redirected_chunks, loop.period, loop.frame_shift // loop.period)
    if start >= loop.start:
        return unrolled, loop
    sources = _redirect_absent_reads(unrolled, loop, start)
    last_read = {name: chunks.copy() for name, chunks in unrolled.last_read.items()}
    for name, value in unrolled.graph.values.items():
        for (source, _), old_sources, new_sources in zip(
            value.uses, unrolled.sources[name], sources[name]
        ):
            time_indexes = np.flatnonzero(old_sources != new_sources)
            np.maximum.at(
                last_read[source], new_sources[time_indexes], unrolled.computed[name][time_indexes]
            )
    return replace(unrolled, sources=sources, last_read=last_read), replace(loop, start=start)


def _redirect_absent_reads(unrolled: UnrolledChunks, loop: Loop, start: int) -> Table:
    """Returns `unrolled.sources` with absent reads from chunk `start` on redirected to zero rows.

    A read gets the source that it has in the loop, if that row is never computed.
    """
    values = unrolled.graph.values
    sources = {}
    for name, value in values.items():
        chunks = unrolled.computed[name]
        time_indexes = np.flatnonzero((chunks >= start) & (chunks < loop.start))
        frame_shifts = -((chunks[time_indexes] - loop.start) // loop.period) * loop.frame_shift
        sources[name] = unrolled.sources[name].copy()
        for (source, _), row in zip(value.uses, sources[name]):
            if not values[source].is_fixed:
                loop_sources = row.take(time_indexes + frame_shifts, mode="clip")
                source_indexes = loop_sources - frame_shifts
                is_unwritten = unrolled.computed[source].take(source_indexes, mode="clip") == NEVER
                is_redirected = (
                    (row[time_indexes] == ABSENT)
                    & (loop_sources != ABSENT)
                    & (source_indexes >= 0)
                    & is_unwritten
                )
                row[time_indexes[is_redirected]] = source_indexes[is_redirected]
    return sources
