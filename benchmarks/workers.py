"""Variants warm up side by side in processes of their own, and are then timed one at a time."""

import contextlib
import functools
import os
import random
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from rich.progress import Progress

from . import processes
from .results import COMPILE_TIMES, OURS, Measurement
from .timing import Step, kernel_times

ROUNDS = 7
_TIME, _PROFILE = "time", "profile"
_left_out: list[str] = []  # in a worker


@dataclass
class Variant:
    workload: str
    name: str
    sample: Callable[[], dict[str, float]]
    facts: dict[str, float] = field(default_factory=dict)
    turns: int = 1  # samples in a round; many short ones even out a busy host
    profiled: Step | None = None  # by default, a sample

    def for_each(self, workloads: Sequence[object]) -> list["Variant"]:
        """One base serves all the workloads that differ only in their adapters."""
        return [replace(self, workload=str(each), facts=self.facts.copy()) for each in workloads]


@dataclass(frozen=True)
class Settings:
    start_method: str
    patience: float  # seconds for a job to be ready
    profile: bool = False
    share_caches: bool = False


Job = functools.partial[list[Variant]]


def medians(samples: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


@contextlib.contextmanager
def on_its_own(what: str) -> Iterator[None]:
    """A part of a job. If it raises, the run fails, but the job's other variants are still timed."""
    try:
        yield
    except Exception:
        _left_out.append(f"{what} is left out: {traceback.format_exc()}")


def _round(variants: Sequence[Variant]) -> list[dict[str, float]]:
    """In a new order on each turn, since a variant gains from what the one before it left in the caches."""
    samples: list[list[dict[str, float]]] = [[] for _ in variants]
    for turn in range(max((variant.turns for variant in variants), default=0)):
        for variant, own in random.sample(list(zip(variants, samples, strict=True)), len(variants)):
            if turn < variant.turns:
                own.append(variant.sample())
    return list(map(medians, samples))


def _serve(parent: Connection, job: Job, neighbours: int, empty_cache: str | None) -> None:
    processes.settle(neighbours)
    if empty_cache:  # so that a process's first compile is a cold one
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=empty_cache, TRITON_CACHE_DIR=f"{empty_cache}/triton")
    with torch.no_grad(), contextlib.suppress(BrokenPipeError):
        try:
            variants = job()
            torch.cuda.empty_cache()
            parent.send(([Measurement(v.workload, v.name, v.facts) for v in variants], _left_out))
            while True:
                if parent.recv() == _TIME:
                    parent.send(_round(variants))
                    continue
                kernels = [kernel_times(v.profiled or v.sample) if v.name == OURS else {} for v in variants]
                torch.cuda.empty_cache()
                parent.send(kernels)
        except Exception:
            parent.send(RuntimeError(traceback.format_exc()))


def _ask(worker: Connection, request: str | None = None) -> Any:
    try:
        if request:
            worker.send(request)
        return worker.recv()
    except (EOFError, ConnectionError):
        return RuntimeError("a worker died, perhaps out of memory")


@contextlib.contextmanager
def _started(jobs: Sequence[Job], settings: Settings) -> Iterator[dict[Connection, Any]]:
    workers: dict[Connection, Any] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        try:
            for number, job in enumerate(jobs):
                cache = None if settings.share_caches else f"{caches}/{number}"
                pipe, process = processes.start(settings.start_method, _serve, job, len(jobs), cache)
                workers[pipe] = process
            yield workers
        finally:
            for process in workers.values():
                process.kill()
            for process in workers.values():
                process.join()  # the next wave needs its memory


def measure(
    jobs: Sequence[Job], progress: Progress, settings: Settings
) -> tuple[list[list[Measurement]], list[str]]:
    """Each job's medians, which are none if it failed or was not ready in time, and the errors."""
    errors: list[str] = []
    ready: dict[Connection, list[Measurement]] = {}

    def complain(error: str) -> None:
        errors.append(error)
        progress.console.print(error)

    def succeeded(worker: Connection, reply: Any) -> bool:
        if isinstance(reply, Exception):
            complain(f"{names[worker]}: {reply}")
            workers[worker].kill()
            ready.pop(worker, None)
        return not isinstance(reply, Exception)

    with _started(jobs, settings) as workers:
        names = {worker: ", ".join(map(str, job.args)) for worker, job in zip(workers, jobs, strict=True)}
        samples: dict[Connection, list[Any]] = {worker: [] for worker in workers}
        waiting, start = list(workers), time.monotonic()
        for _ in progress.track(jobs, description="compiling"):
            done: Any = wait(waiting, max(0, start + settings.patience - time.monotonic()))
            waiting.remove(worker := (done or waiting)[0])
            reply = _ask(worker) if done else TimeoutError(f"not ready after {settings.patience:.0f} s")
            if succeeded(worker, reply):
                ready[worker], left_out = reply
                progress.console.print(f"ready after {time.monotonic() - start:.0f} s: {names[worker]}")
                for error in left_out:
                    complain(error)
        start = time.monotonic()
        for _ in progress.track(range(ROUNDS), description="timing"):
            for worker in list(ready):
                if succeeded(worker, reply := _ask(worker, _TIME)):
                    samples[worker].append(reply)
        progress.console.print(f"timed in {time.monotonic() - start:.0f} s")
        for worker in list(ready) if settings.profile else ():
            if succeeded(worker, reply := _ask(worker, _PROFILE)):
                for measurement, kernels in zip(ready[worker], reply, strict=True):
                    measurement.kernels = kernels

    for worker, measurements in ready.items():
        for measurement, own in zip(measurements, zip(*samples[worker], strict=True), strict=True):
            measurement.figures.update(medians(own))
            for key in COMPILE_TIMES if settings.share_caches else ():
                measurement.figures.pop(key, None)
    return [ready.get(worker, []) for worker in workers], errors
