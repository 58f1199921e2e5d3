"""Distributes items over threads or a Ray cluster, and returns results in input order."""

import os
import site
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnet3c import limits
from nnet3c.errors import Error
from nnet3c.runtime.model import BackendName
from nnet3c.validation import validate_integer

MAX_RETRY_COUNT = 5
"""The number of times that Ray resubmits an item after its worker process dies."""


@dataclass(frozen=True, slots=True)
class Workers:
    jobs: int | None = None
    ray: str | None = None
    threads: int = 1
    needs_gpu: bool = False

    def __post_init__(self) -> None:
        if self.jobs is not None:
            validate_integer("--jobs", self.jobs, 1, limits.MAX_THREAD_COUNT)

    def get_driver_backend(self, backend: BackendName) -> BackendName:
        """Returns this process's back end. A Ray driver only needs to validate the model."""
        return "numpy" if self.ray else backend

    @property
    def is_serial(self) -> bool:
        """Whether the calling thread processes all items."""
        return not self.ray and self.jobs in (None, 1)

    def map[Item, Result](
        self,
        worker: Callable[[Item], Result],
        worker_factory: Callable[[], Callable[[Item], Result]],
        items: Iterable[Item],
    ) -> Iterator[tuple[Item, Result]]:
        """Yields each of `items` with its result, in input order.

        Threads share `worker`. Each Ray process calls `worker_factory` to create its own.
        """
        if self.is_serial:
            yield from ((item, worker(item)) for item in items)
        elif self.ray:
            with _open_ray_session(self, worker_factory) as (submit, worker_count):
                yield from _map_in_order(submit, items, worker_count)
        else:
            pool = ThreadPoolExecutor(self.jobs, "nnet3c-job")
            jobs = self.jobs or 1
            try:
                yield from _map_in_order(lambda item: pool.submit(worker, item), items, jobs)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)


def _map_in_order[Item, Result](
    submit: Callable[[Item], Future[Result]], items: Iterable[Item], worker_count: int
) -> Iterator[tuple[Item, Result]]:
    """Yields results in input order, with about two pending items per worker to bound memory."""
    pending: deque[tuple[Item, Future[Result]]] = deque()

    def pop_results(max_pending_count: int) -> Iterator[tuple[Item, Result]]:
        while pending and (len(pending) > max_pending_count or pending[0][1].done()):
            item, future = pending.popleft()
            yield item, future.result()

    remaining = iter(items)
    while True:
        try:
            item = next(remaining)
        except StopIteration:
            break
        except Error:  # The items before the read error are still completed.
            yield from pop_results(0)
            raise
        pending.append((item, submit(item)))
        yield from pop_results(2 * worker_count)
    yield from pop_results(0)


_WORKER_CACHE: dict[str, Callable[[Any], Any]] = {}
"""In a Ray process, the worker of the current run, by run id."""


def _run_ray_task(run_id: str, factory_refs: list[Any], item: Any) -> Any:
    """Processes `item` in a Ray process, which creates its worker on the first call for `run_id`.

    `factory_refs` is a list because Ray would fetch a bare object reference for every task.
    """
    import ray  # noqa: PLC0415 - an optional extra

    if run_id not in _WORKER_CACHE:
        _WORKER_CACHE.clear()
        working_directory, worker_factory = ray.get(factory_refs[0])
        with suppress(OSError):  # Resolve relative paths as the driver does.
            os.chdir(working_directory)
        _WORKER_CACHE[run_id] = worker_factory()
    return _WORKER_CACHE[run_id](item)


@contextmanager
def _override_environment(**values: str) -> Iterator[None]:
    previous_environment = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(previous_environment)


@contextmanager
def _open_ray_session[Item, Result](
    workers: Workers, worker_factory: Callable[[], Callable[[Item], Result]]
) -> Iterator[tuple[Callable[[Item], Future[Result]], int]]:
    """Connects to Ray, and yields a function that submits an item, and the worker count."""
    privacy_variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if workers.ray == "local":
        privacy_variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = (
            "0"  # On Linux too, this means loopback.
        )
    # Ray reports a dead worker on standard output, where it would be mixed with the results.
    with (
        _override_environment(**privacy_variables),
        tempfile.TemporaryDirectory() as temporary_directory,
        redirect_stdout(sys.stderr),
    ):
        try:
            import ray  # noqa: PLC0415 - an optional extra
        except ImportError:
            remedy = "Install it with `pip install ray`. Python 3.15 has no build, so use 3.14."
            raise Error("--ray needs Ray.", remedy) from None
        try:
            _connect_to_ray(ray, workers, Path(temporary_directory))
            _check_resources(workers, [node["Resources"] for node in ray.nodes() if node["Alive"]])
            run_id = uuid.uuid4().hex
            factory_refs = [ray.put((os.getcwd(), worker_factory))]
            resources = {"num_cpus": workers.threads, "num_gpus": int(workers.needs_gpu)}
            task = ray.remote(max_retries=MAX_RETRY_COUNT, max_calls=0, **resources)(_run_ray_task)
            worker_count = workers.jobs or max(1, int(ray.cluster_resources().get("CPU", 1)))
            yield lambda item: task.remote(run_id, factory_refs, item).future(), worker_count
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), Error):
                raise cause from None
            remedy = "Every node needs this release of nnet3c. Continue with --resume."
            raise Error(f"Ray failed: {str(cause or error).strip()[:300]}", remedy) from None
        finally:
            ray.shutdown()


def _check_resources(workers: Workers, nodes: list[dict[str, float]]) -> None:
    """Rejects a task that fits on none of `nodes`, because Ray would queue it indefinitely."""
    if workers.needs_gpu and not (nodes := [node for node in nodes if node.get("GPU", 0) >= 1]):
        cause = "--backend cuda needs 1 GPU for each task, but no Ray node has a GPU."
        raise Error(cause, "Add a node with a GPU, or use --backend native.", workers.ray or "")
    max_cpu_count = int(max((node.get("CPU", 0) for node in nodes), default=0))
    if workers.threads > max_cpu_count:
        node_description = "Ray node with a GPU" if workers.needs_gpu else "Ray node"
        raise Error(
            f"--threads is {workers.threads}, but no {node_description} has more than "
            f"{max_cpu_count} CPU{'s' * (max_cpu_count != 1)}.",
            f"Use --threads {max_cpu_count} or fewer, or add a larger node."
            if max_cpu_count
            else "Start a worker node with CPUs first.",
            workers.ray or "",
        )


def _connect_to_ray(ray: Any, workers: Workers, temporary_directory: Path) -> None:
    logging_options = {"logging_level": "ERROR", "log_to_driver": False}
    try:
        if workers.ray != "local":
            ray.init(workers.ray, **logging_options)
            return
        # Even with statistics off, Ray asks the cloud providers' metadata servers where it is
        # running, unless it finds this file in the home directory.
        (temporary_directory / "ray_bootstrap_config.yaml").write_text("{}")
        home_variables = dict.fromkeys(("HOME", "USERPROFILE"), str(temporary_directory))
        cache_directory = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        cpu_count = workers.jobs and workers.jobs * workers.threads
        with _override_environment(
            **home_variables, PYTHONUSERBASE=site.getuserbase(), XDG_CACHE_HOME=cache_directory
        ):
            ray.init("local", num_cpus=cpu_count, include_dashboard=False, **logging_options)
    except Exception as error:  # Ray raises a plain Exception when its startup times out.
        remedy = "Specify local, auto, or the HOST:PORT that `ray start --head` printed."
        raise Error(
            f"Ray cannot be reached: {str(error).strip()[:300]}", remedy, workers.ray or ""
        ) from None
