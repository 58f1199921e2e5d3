"""Serves many live streams from asyncio. All pending requests are batched into one `model.push`.

Usage: python examples/serve.py [MODEL [CLIENTS]]
"""

import argparse
import asyncio
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nnet3c


class Request(NamedTuple):
    stream: nnet3c.Stream
    frames: np.ndarray | None
    ivector: np.ndarray | None
    future: asyncio.Future


class Server:
    """Queues requests while a batch is computed, so that the batch size grows with the load."""

    def __init__(self, model):
        self.model = model
        self.queue = asyncio.Queue()
        self.batch_sizes = []

    async def push(self, stream, frames, ivector=None):
        """Returns the rows for `frames`, or finishes `stream` if `frames` is None.

        Await each call before the next call for the same stream.
        """
        future = asyncio.get_running_loop().create_future()
        self.queue.put_nowait(Request(stream, frames, ivector, future))
        return await future

    async def run(self):
        while True:
            requests = [await self.queue.get()]
            requests += [self.queue.get_nowait() for _ in range(self.queue.qsize())]
            self.batch_sizes.append(len(requests))
            await self.resolve_requests(
                [request for request in requests if request.frames is not None]
            )
            await self.resolve_requests([request for request in requests if request.frames is None])

    async def resolve_requests(self, requests):
        if not requests:
            return
        # The model releases the GIL, so the event loop keeps running.
        results = await asyncio.to_thread(self.compute_batch, requests)
        for request, result in zip(requests, results):
            if request.future.cancelled():
                continue
            if isinstance(result, nnet3c.Error):
                request.future.set_exception(result)
            else:
                request.future.set_result(result)

    def compute_batch(self, requests):
        streams, frames, ivectors, _ = zip(*requests)
        try:
            if frames[0] is None:
                return self.model.finish(streams)
            return self.model.push(streams, frames, ivectors)
        except nnet3c.Error as error:
            # A rejected batch changes no stream, so each request can be retried separately.
            return (
                [error]
                if len(requests) == 1
                else [self.compute_batch([request])[0] for request in requests]
            )


async def simulate_client(server, frames, ivector, delay):
    """Simulates a connection that sends 10 frames every 0.1 s, and returns its output rows."""
    await asyncio.sleep(delay)
    stream = server.model.stream()
    rows = []
    for start in range(0, len(frames), 10):
        rows.append(await server.push(stream, frames[start : start + 10], ivector))
        await asyncio.sleep(0.1)
    return np.concatenate([*rows, await server.push(stream, None)])


async def main(path, client_count):
    model = nnet3c.compile(nnet3c.load(path), frame_subsampling_factor=3)
    server = Server(model)
    rng = np.random.default_rng(0)
    ivector = np.zeros(model.ivector_dim) if model.ivector_dim else None
    utterances = [
        rng.standard_normal((rng.integers(50, 150), model.input_dim)) for _ in range(client_count)
    ]
    server_task = asyncio.create_task(server.run())
    outputs = await asyncio.gather(
        *(simulate_client(server, frames, ivector, rng.random() / 2) for frames in utterances)
    )
    server_task.cancel()
    match_count = sum(
        np.array_equal(rows, model.run(frames, ivector))
        for rows, frames in zip(outputs, utterances)
    )
    max_batch_size = max(server.batch_sizes)
    print(
        f"{match_count} of {client_count} streams equal model.run; "
        f"batches of up to {max_batch_size}"
    )


if __name__ == "__main__":
    default_model = Path(__file__).parent.parent / "configs" / "tdnnf.config"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=default_model)
    parser.add_argument("clients", nargs="?", type=int, default=100)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.model, arguments.clients))
