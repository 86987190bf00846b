"""Training many members: here, in local processes, or on a Dask cluster."""

import os
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import bar, duration, log
from mtd_tf.training import model_files
from mtd_tf.training.fitting import History
from mtd_tf.training.member import MemberJob, train_member
from mtd_tf.training.workers import Call, ForkedWorkers, let_gpu_memory_grow, local_jobs, start_local_worker

_SECONDS_TO_MEASURE = 8
_SECONDS_TO_CONNECT = 15


@dataclass(frozen=True)
class Workers:
    """Where members train.

    Args:
        jobs: Local processes. `None`: one per core, or a single one where there is a GPU.
        scheduler: The address of a running Dask scheduler, in place of local processes.
        imports: Trusted modules that define the custom layers of members.
    """

    jobs: int | None = None
    scheduler: str | None = None
    imports: Sequence[str] = ()


@dataclass(frozen=True)
class Trained:
    index: int
    content: bytes = field(repr=False)
    history: History
    seconds: float


def announce_device(scheduler: str | None = None) -> None:
    """Says where TensorFlow computes. It uses the first GPU that it sees."""
    device = "CPU (TensorFlow sees no GPU)"
    if gpus := tf.config.get_visible_devices("GPU"):
        name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", gpus[0].name)
        device = f"GPU ({name})" + (f", the first of {len(gpus)}" if len(gpus) > 1 else "")
    log.info("Device   %s%s", device, "; members train on the Dask workers' devices" if scheduler else "")


def train_all(member_jobs: Sequence[MemberJob], workers: Workers) -> Iterator[Trained]:
    """Yields each member as soon as it is done. A member that is refused stops none of the others."""
    if not member_jobs:
        return
    if workers.scheduler is not None:  # Another machine cannot read rows that are kept on this one's disk.
        member_jobs = [
            replace(job, train=job.train.loaded(), validation=job.validation.loaded()) for job in member_jobs
        ]
    refusals, count = [], len(member_jobs)
    with (
        tempfile.TemporaryDirectory() as folder,
        _runner(workers, count) as run,
        _watching(Path(folder), [*map(_work, member_jobs)]),
    ):
        calls = (joblib.delayed(_train)(index, job, Path(folder)) for index, job in enumerate(member_jobs))
        for result in run(calls):
            if isinstance(result, InputError):
                refusals.append(result)
            else:
                (Path(folder) / str(result.index)).write_text("1")
                yield result
    if refusals:
        raise refusals[0]


def _work(job: MemberJob) -> float:
    """Roughly, in passes through a network."""
    settings = job.settings
    passes = {"plain": 3, "n-fgsm": 5, "interval": 9}.get(settings.method, 3 + 2 * settings.attack_steps)
    return passes * (settings.epochs or 1) * settings.effort * len(job.train)


def _train(index: int, job: MemberJob, folder: Path) -> Trained | InputError:
    def leave_progress(done: float) -> None:
        # A worker on another machine has no such folder; its member shows once it is done.
        with suppress(OSError):
            (folder / str(index)).write_text(str(done))

    started = time.monotonic()
    try:
        member, history = train_member(job, leave_progress)
    except InputError as refusal:
        return refusal
    stored = member if job.backbone is None else member.head
    return Trained(index, model_files.to_bytes(stored), history, time.monotonic() - started)


@contextmanager
def _runner(workers: Workers, members: int) -> Iterator[Callable[[Iterable[Call]], Iterator[Any]]]:
    """A function that makes calls on the workers, and gives their results as they come."""

    def through_joblib(calls: Iterable[Call]) -> Iterator[Any]:
        return joblib.Parallel(return_as="generator_unordered", batch_size=1, max_nbytes=None)(calls)

    if workers.scheduler is not None:
        with _dask_backend(workers.scheduler):
            yield through_joblib
        return
    jobs = min(local_jobs(workers.jobs or (1 if tf.config.list_physical_devices("GPU") else None)), members)
    threads, forked = max(1, joblib.cpu_count() // jobs), ForkedWorkers.ready
    start = {"initializer": start_local_worker, "initargs": (os.getpid(), threads)}
    try:
        with joblib.parallel_config("loky", n_jobs=jobs, idle_worker_timeout=5, **start):
            yield partial(forked.run, jobs=jobs, threads=threads) if forked and jobs > 1 else through_joblib
    except BrokenProcessPool:
        raise InputError(
            "A training process died, most often for lack of memory. Run again with --jobs 1: it resumes."
        ) from None


@contextmanager
def _watching(folder: Path, work: list[float]) -> Iterator[None]:
    """Shows the progress that workers leave in `folder`, and says early how long it will all take."""
    stop = threading.Event()
    done: dict[str, float] = {}

    def watch() -> None:
        first, estimated = None, False
        with bar("Training") as show:
            while not stop.wait(0.5):
                for file in folder.iterdir():
                    done[file.name] = float(file.read_text() or done.get(file.name, 0))
                share = sum(fraction * work[int(name)] for name, fraction in done.items()) / sum(work)
                now = time.monotonic()
                show(share)
                first = first or ((now, share) if share else None)
                if first and not estimated and now - first[0] > _SECONDS_TO_MEASURE and share > first[1]:
                    estimated = True
                    left = duration((now - first[0]) * (1 - share) / (share - first[1]))
                    log.info("Training will take roughly %s more. Stop it at any time: it resumes.", left)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def _dask_backend(address: str) -> Iterator[None]:
    """Member jobs travel inside their tasks, so the scheduler can give a lost worker's member to another."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Install mtd-tf with its `dask` extra.") from None
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    backend = {"n_jobs": -1, "wait_for_workers_timeout": 60}
    with client, joblib.parallel_config("dask", **backend), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        client.register_worker_callbacks(let_gpu_memory_grow)  # Also on workers that join later.
        yield
