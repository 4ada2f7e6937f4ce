"""Clocks. Each returns one sample, in milliseconds for one step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Step = Callable[[], object]


def wall_ms(step: Step, steps: int, device: str, warm: bool = True) -> float:
    """What a user waits: the host's work and the device's, whichever is longer."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    if warm:
        step()
    wait()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return (time.perf_counter() - start) * 1e3 / steps


def device_ms(step: Step, steps: int, queueing_ms: float = 0.1, warm: bool = True) -> float:
    """The GPU's time alone: it spins first, for as long as the host needs to queue every step."""
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(queueing_ms * (steps + 1) * 3e6))  # in cycles, at up to 3 GHz
    if warm:
        step()
    start.record()
    for _ in range(steps):
        step()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / steps


def host_ms(step: Step, steps: int) -> float:
    """The host's time alone, to queue a step. Once that is the longer one, the GPU waits."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    stop = time.perf_counter()
    torch.cuda.synchronize()
    return (stop - start) * 1e3 / steps


def all_clocks(step: Step, steps: int, steps_alone: int) -> dict[str, float]:
    """The wall's, and then each side's alone, which tell whether the GPU or the host sets the pace."""
    ms = wall_ms(step, steps, "cuda")
    return {"ms": ms, "device_ms": device_ms(step, steps_alone, ms), "host_ms": host_ms(step, steps_alone)}


def leave_the_default_stream() -> None:
    """No graph can be captured on it, and some steps must be captured on the stream that warmed them up."""
    torch.cuda.set_stream(torch.cuda.Stream())


def captured(step: Step, pool: Any = None) -> Step:
    """A step that has run before, as a CUDA graph's replay."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, pool, None if stream == torch.cuda.default_stream() else stream):
        step()
    return graph.replay


def replay_ms(replay: Step, samples: int = 3) -> float:
    return statistics.median(device_ms(replay, 1) for _ in range(samples))


def kernel_times(step: Step) -> dict[str, tuple[int, float]]:
    """Each GPU kernel's launches and their microseconds together, the longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    kernels = [each for each in profile.key_averages() if each.device_time_total]
    kernels.sort(key=lambda each: -each.device_time_total)
    return {each.key: (each.count, round(each.device_time_total, 1)) for each in kernels}
