import asyncio
import sys

import pytest

import nnet3c
from examples.serve import Server
from tests.helpers import DATA, ROOT, create_noise, run_program


def test_server_output_equals_model_run_for_every_stream():
    stdout = run_program(sys.executable, ROOT / "examples" / "serve.py").decode()
    assert stdout.startswith("100 of 100 streams equal model.run")


def test_invalid_request_does_not_fail_its_batch():
    async def run_two_clients():
        server = Server(nnet3c.compile(nnet3c.load(DATA / "tiny.mdl"), 2))
        server_task = asyncio.create_task(server.run())
        pushes = (server.push(server.model.stream(), create_noise(0, 5, dim)) for dim in (2, 3))
        results = await asyncio.gather(*pushes, return_exceptions=True)
        server_task.cancel()
        return server.batch_sizes, *results

    batch_sizes, rows, error = asyncio.run(run_two_clients())
    assert (batch_sizes, rows.shape) == ([2], (4, 3))
    with pytest.raises(nnet3c.Error, match="3 values each"):
        raise error
