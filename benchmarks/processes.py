"""Starting workers. They are forked where CUDA allows it, so that a run imports its libraries only once."""

import ctypes
import importlib
import multiprocessing
import os
import platform
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from multiprocessing.util import register_after_fork
from typing import Any

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_AUTOTUNING_PASSES = 3


def start(method: str, target: Callable[..., None], *args: Any) -> tuple[Connection, Any]:
    """Our end of a pipe, and a process that runs `target(its end, *args)`."""
    context: Any = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    register_after_fork(ours, Connection.close)  # or workers would outlive a parent that is killed
    process = context.Process(target=target, args=(theirs, *args))
    process.start()
    theirs.close()
    return ours, process


def _name_the_gpu(parent: Connection) -> None:
    try:
        parent.send(torch.cuda.get_device_name(torch.empty(1, device="cuda").device))
    except RuntimeError:
        parent.send(None)


def preload(modules: Iterable[str], on_gpu: bool) -> tuple[str, str | None]:
    """Import what workers will need. Returns how to start them, and the GPU's name."""
    for name in modules:
        importlib.import_module(name)
    method, gpu = "fork" if platform.system() == "Linux" else "spawn", None
    if on_gpu:
        pipe, probe = start(method, _name_the_gpu)
        probe.join(30)
        gpu = pipe.recv() if probe.exitcode == 0 else None
        probe.kill()
        if gpu is None:  # some import started CUDA
            return "spawn", torch.cuda.get_device_name()
    return method, gpu


def _autotune_on_a_busy_gpu() -> None:
    """Beside other workers, one pass may pick a kernel that is twice as slow, and the caches then keep it."""
    autotuner = importlib.import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    one_pass = autotuner.benchmark_all_configs

    def best_of_several(*args: Any, **kwargs: Any) -> dict[object, float]:
        passes = [one_pass(*args, **kwargs) for _ in range(_AUTOTUNING_PASSES)]
        return {launcher: min(times[launcher] for times in passes) for launcher in passes[0]}

    autotuner.benchmark_all_configs = best_of_several


def settle(neighbours: int) -> None:
    """In a worker, which is one of so many."""
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    _autotune_on_a_busy_gpu()
    if platform.libc_ver()[0] == "glibc":
        # Its moving thresholds cost one process page faults on each step and spare the next, by luck.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:  # or each would start a pool for every core
        config = importlib.import_module("torch._inductor.config")
        config.compile_threads = max(1, config.compile_threads // neighbours)
