"""Variants warm up side by side in processes of their own, and are then timed one at a time."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch
from rich.progress import Progress

from .results import Measurement

ROUNDS = 7


@dataclass
class Variant:
    workload: str
    name: str
    sample: Callable[[], dict[str, float]]
    facts: dict[str, float] = field(default_factory=dict)


Job = Callable[[], list[Variant]]


def _serve(job: Job, parent: Connection) -> None:
    # Empty caches, so that a process's first compile is a cold one.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, torch.no_grad():
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        try:
            variants = job()
            torch.cuda.empty_cache()
            parent.send([Measurement(v.workload, v.name, v.facts) for v in variants])
            while parent.recv():
                parent.send([variant.sample() for variant in variants])
        except Exception:
            parent.send(RuntimeError(traceback.format_exc()))


def _receive(worker: Connection) -> Any:
    try:
        return worker.recv()
    except EOFError:
        return RuntimeError("a worker died, perhaps out of memory")


def measure(title: str, jobs: Sequence[Job], progress: Progress) -> tuple[list[Measurement], list[str]]:
    """The medians of the jobs that ran, and the errors of those that did not."""
    context = multiprocessing.get_context("spawn")
    processes, workers = [], []
    for job in jobs:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(job, theirs)))
        processes[-1].start()
        theirs.close()
        workers.append(ours)
    try:
        replies = {w: _receive(w) for w in progress.track(workers, description=f"{title}: compiling")}
        errors = [str(reply) for reply in replies.values() if isinstance(reply, Exception)]
        samples: dict[Connection, list[Any]] = {w: [] for w in workers if isinstance(replies[w], list)}
        for _ in progress.track(range(ROUNDS), description=f"{title}: timing"):
            for worker in list(samples):
                worker.send(True)
                samples[worker].append(_receive(worker))
                if isinstance(samples[worker][-1], Exception):
                    errors.append(str(samples.pop(worker)[-1]))
    finally:
        for worker in workers:
            with contextlib.suppress(OSError):
                worker.send(False)
        for process in processes:
            process.join(10)
            process.kill()
    for worker, rounds in samples.items():
        for measurement, own in zip(replies[worker], zip(*rounds, strict=True), strict=True):
            measurement.figures.update({key: statistics.median(s[key] for s in own) for key in own[0]})
    return [measurement for worker in samples for measurement in replies[worker]], errors
