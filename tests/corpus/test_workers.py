"""--jobs, --ray and --resume give the same output as one uninterrupted job."""

import importlib.util
import ipaddress
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from nnet3c.corpus import compute
from nnet3c.corpus.workers import Workers, _check_resources
from nnet3c.errors import Error
from tests.helpers import DATA, create_noise, read_table, write_table

MODEL = DATA / "tiny.mdl"
COMMAND = [sys.executable, "-m", "nnet3c", "compute", MODEL]
KEYS = [f"u{index}" for index in range(40)]


@pytest.fixture(autouse=True)
def expected_outputs(tmp_path, monkeypatch, cli):
    """Writes feats.ark, and returns the output files of a serial run."""
    monkeypatch.chdir(tmp_path)
    write_table(
        "ark:feats.ark", {key: create_noise(n, 1 + n * 7 % 300, 2) for n, key in enumerate(KEYS)}
    )
    assert cli("compute", MODEL, "feats.ark", "ark,scp:out,out.scp").status == 0
    outputs = read_outputs()
    for name in outputs:
        Path(name).unlink()
    return outputs


def read_outputs():
    return {path.name: path.read_bytes() for path in Path().glob("out*")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def count_journal_entries():
    journal = Path("out.journal.partial")
    return journal.read_bytes().count(b"\n") - 1 if journal.exists() else 0


@pytest.mark.parametrize("jobs", [1, 3])
def test_output_is_independent_of_jobs_batch_size_and_block_size(
    jobs, expected_outputs, cli, monkeypatch
):
    monkeypatch.setattr(compute, "BATCH_BYTES", 2000)
    monkeypatch.setattr("nnet3c.runtime.model.PIECE_BYTES", 100)
    assert cli("compute", f"--jobs={jobs}", MODEL, "feats.ark", "ark,scp:out,out.scp").status == 0
    assert read_outputs() == expected_outputs


def test_number_of_pending_items_is_bounded():
    consumed_items = []
    items = (consumed_items.append(n) or n for n in range(1000))
    for item, result in Workers(jobs=3).map(lambda n: -n, None, items):
        assert (result, len(consumed_items) - item <= 7) == (-item, True)
    assert len(consumed_items) == 1000


@pytest.fixture
def killed_run():
    """Leaves the files of a run that was killed after 25 utterances."""
    data = Path("feats.ark").read_bytes()
    with subprocess.Popen([*COMMAND, "-", "ark,scp:out,out.scp"], stdin=subprocess.PIPE) as process:
        process.stdin.write(data[: data.index(b"u25 ") + 30])
        process.stdin.flush()
        wait_until(lambda: count_journal_entries() == 25)
        process.kill()


@pytest.mark.parametrize(
    ("name", "truncated_bytes", "completed_count"),
    [("out.partial", 0, 25), ("out.partial", 9, 24), ("out.journal.partial", 1, 24)],
)
def test_killed_run_resumes_without_repeating_items(
    name, truncated_bytes, completed_count, killed_run, expected_outputs, cli, monkeypatch
):
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[:-truncated_bytes] if truncated_bytes else data + b"half a matrix")
    computed_keys = []
    run_batch = compute.BatchRunner.__call__

    def record_keys(runner, batch, delivery):
        computed_keys.extend(key for key, _ in batch)
        return run_batch(runner, batch)

    monkeypatch.setattr(compute.BatchRunner, "__call__", record_keys)
    assert cli("compute", "--resume", MODEL, "feats.ark", "ark,scp:out,out.scp").status == 0
    assert computed_keys == KEYS[completed_count:]
    assert read_outputs() == expected_outputs


def test_changed_options_require_overwrite_instead_of_resume(killed_run, expected_outputs, cli):
    original_outputs = read_outputs()
    result = cli("compute", "--resume", "--apply-exp", MODEL, "feats.ark", "ark,scp:out,out.scp")
    assert (result.status, "other options" in result.err, read_outputs()) == (
        1,
        True,
        original_outputs,
    )
    assert "'-' is a pipe" in cli("compute", "--resume", MODEL, "feats.ark", "-").err
    result = cli("compute", MODEL, "feats.ark", "ark,scp:out,out.scp")
    assert (result.status, "unfinished run" in result.err, read_outputs()) == (
        1,
        True,
        original_outputs,
    )
    assert cli("compute", "--overwrite", MODEL, "feats.ark", "ark,scp:out,out.scp").status == 0
    assert read_outputs() == expected_outputs


def test_resume_rejects_changed_features(killed_run, expected_outputs, cli):
    original_outputs = read_outputs()
    write_table(
        "ark:other.ark", {key: rows + 1 for key, rows in read_table("ark:feats.ark").items()}
    )
    result = cli("compute", "--resume", MODEL, "other.ark", "ark,scp:out,out.scp")
    assert (result.status, "other data" in result.err, read_outputs()) == (
        1,
        True,
        original_outputs,
    )
    assert cli("compute", "--resume", MODEL, "feats.ark", "ark,scp:out,out.scp").status == 0
    assert read_outputs() == expected_outputs


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`")
def test_a_local_ray_stays_on_loopback_and_survives_a_killed_worker(expected_outputs):
    data = Path("feats.ark").read_bytes()
    middle = data.index(b"u20 ")
    with psutil.Popen(
        [*COMMAND, "--ray=local", "--jobs=2", "-", "ark,scp:out,out.scp"], stdin=subprocess.PIPE
    ) as process:
        process.stdin.write(data[:middle])
        process.stdin.flush()
        wait_until(lambda: count_journal_entries() > 10)
        processes = [process, *process.children(recursive=True)]
        endpoints = [
            endpoint
            for child in processes
            for connection in child.net_connections()
            for endpoint in (connection.laddr, connection.raddr)
            if endpoint
        ]
        addresses = {
            ipaddress.ip_address(endpoint.ip.removeprefix("::ffff:")) for endpoint in endpoints
        }
        next(child for child in processes if child.cmdline()[0].startswith("ray::IDLE")).kill()
        process.communicate(data[middle:])
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert (process.returncode, read_outputs()) == (0, expected_outputs)


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`")
def test_local_ray_rejects_more_threads_than_cpus():
    command = [*COMMAND, "--ray=local", "--threads=2", "feats.ark", "ark:out"]
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (process.returncode, Path("out").exists()) == (1, False)
    assert "--threads is 2, but no Ray node has more than 1 CPU." in process.stderr


@pytest.mark.parametrize(
    ("threads", "needs_gpu", "nodes", "expected"),
    [
        (8, False, [{"CPU": 4}, {"CPU": 6}], "no Ray node has more than 6 CPUs"),
        (1, False, [{"memory": 1e9}], "Start a worker node"),
        (1, True, [{"CPU": 4}], "no Ray node has a GPU"),
        (4, True, [{"CPU": 8}, {"CPU": 2, "GPU": 1}], "with a GPU has more than 2 CPUs"),
    ],
)
def test_a_task_must_fit_on_one_ray_node(threads, needs_gpu, nodes, expected):
    workers = Workers(ray="auto", threads=threads, needs_gpu=needs_gpu)
    with pytest.raises(Error, match=expected):
        _check_resources(workers, nodes)
    _check_resources(workers, [*nodes, {"CPU": threads, "GPU": 1}])
