"""Variants warm up side by side in processes of their own, and are then timed one at a time."""

import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from rich.progress import Progress

from .results import OURS, Measurement
from .timing import kernel_times

ROUNDS = 7
_TIME, _PROFILE = "time", "profile"


@dataclass
class Variant:
    workload: str
    name: str
    sample: Callable[[], dict[str, float]]
    facts: dict[str, float] = field(default_factory=dict)
    turns: int = 1  # samples in a round; many short ones even out a busy host


Job = functools.partial[list[Variant]]


def _medians(samples: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def _serve(job: Job, parent: Connection) -> None:
    # Empty caches, so that a process's first compile is a cold one.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, torch.no_grad():
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        try:
            variants = job()
            torch.cuda.empty_cache()
            parent.send([Measurement(v.workload, v.name, v.facts) for v in variants])
            while request := parent.recv():
                if request == _PROFILE:
                    parent.send([kernel_times(v.sample) if v.name == OURS else {} for v in variants])
                    continue
                turns = [[variant.sample() for variant in variants] for _ in range(variants[0].turns)]
                parent.send([_medians(own) for own in zip(*turns, strict=True)])
        except Exception:
            parent.send(RuntimeError(traceback.format_exc()))


def _receive(worker: Connection) -> Any:
    try:
        return worker.recv()
    except EOFError:
        return RuntimeError("a worker died, perhaps out of memory")


def measure(
    jobs: Sequence[Job], progress: Progress, patience: float, profile: bool = False
) -> tuple[list[Measurement], list[str]]:
    """The medians of the jobs that were ready within `patience` seconds, and the errors of the others."""
    # glibc's moving thresholds cost one process page faults on each step and spare the next, by luck.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**32))
    context = multiprocessing.get_context("spawn")
    processes: dict[Connection, Any] = {}
    names: dict[Connection, str] = {}
    for job in jobs:
        ours, theirs = context.Pipe()
        processes[ours], names[ours] = (
            context.Process(target=_serve, args=(job, theirs)),
            ", ".join(map(str, job.args)),
        )
        processes[ours].start()
        theirs.close()
    errors: list[str] = []
    ready: dict[Connection, list[Measurement]] = {}
    samples: dict[Connection, list[Any]] = {worker: [] for worker in processes}

    def succeeded(worker: Connection, reply: Any) -> bool:
        if isinstance(reply, Exception):
            errors.append(f"{names[worker]}: {reply}")
            progress.console.print(errors[-1])
            processes[worker].kill()
            ready.pop(worker, None)
        return not isinstance(reply, Exception)

    try:
        waiting, start = list(processes), time.monotonic()
        for _ in progress.track(jobs, description="compiling"):
            done: Any = wait(waiting, max(0, start + patience - time.monotonic()))
            waiting.remove(worker := (done or waiting)[0])
            reply = _receive(worker) if done else TimeoutError(f"not ready after {patience:.0f} s")
            if succeeded(worker, reply):
                ready[worker] = reply
                progress.console.print(f"ready after {time.monotonic() - start:.0f} s: {names[worker]}")
        for _ in progress.track(range(ROUNDS), description="timing"):
            for worker in list(ready):
                worker.send(_TIME)
                if succeeded(worker, reply := _receive(worker)):
                    samples[worker].append(reply)
        for worker in list(ready) if profile else ():
            worker.send(_PROFILE)
            if succeeded(worker, reply := _receive(worker)):
                for measurement, kernels in zip(ready[worker], reply, strict=True):
                    measurement.kernels = kernels
    finally:
        for worker in ready:
            with contextlib.suppress(OSError):
                worker.send(False)
        deadline = time.monotonic() + 5  # for them to delete their caches
        for process in processes.values():
            process.join(max(0, deadline - time.monotonic()))
            process.kill()

    measurements = []
    for worker in filter(ready.__contains__, processes):
        for measurement, own in zip(ready[worker], zip(*samples[worker], strict=True), strict=True):
            measurement.figures.update(_medians(own))
            measurements.append(measurement)
    return measurements, errors
