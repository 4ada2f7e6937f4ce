"""Sweep the tiles for few tokens, and print the best beside the shipped ones.

Run `python -m benchmarks.tune`. Findings go into the kernels' `tuning.py`.
"""

import argparse
import functools
import itertools
import multiprocessing
from pathlib import Path
from typing import NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from lora_fused._cli.timing import relative_error
from lora_fused_kernels.gpu.hardware import Tiles, block_for, hardware
from lora_fused_kernels.lora.four_bits import NESTED_BLOCK
from lora_fused_kernels.lora.gpu.few_tokens import FewTokens
from lora_fused_kernels.lora.gpu.projection import project
from lora_fused_kernels.lora.gpu.tuning import Plan, plan_projection
from lora_fused_kernels.lora.problem import Projection

from .layer import COPIES, GROUPS, random_group
from .timing import replay_ms


class Case(NamedTuple):
    tokens: int
    adapters: int
    dtype: torch.dtype
    four_bits: bool = False


CASES = [
    *(Case(tokens, 1, torch.float32) for tokens in (1, 32, 256)),
    Case(32, 8, torch.float32),
    Case(32, 32, torch.bfloat16),
    *(Case(tokens, 8, torch.bfloat16) for tokens in (16, 32, 64, 128, 256, 512, 1024)),
]
FOUR_BIT_CASES = [Case(32, 8, torch.float32, four_bits=True)]
BLOCK_SIZE = 64


def _with_a_random_nf4_base(p: Projection) -> Projection:
    def random_bytes(count: int) -> torch.Tensor:
        return torch.randint(256, (count,), dtype=torch.uint8, device=p.x.device)

    uniform, scales = functools.partial(torch.rand, device=p.x.device), []
    for weight in p.weights:
        blocks = weight.numel() // BLOCK_SIZE
        scales += [uniform(blocks // NESTED_BLOCK) / 32, random_bytes(blocks), uniform(256), uniform(()) / 64]
    packed = [random_bytes(weight.numel() // 2)[:, None] for weight in p.weights]
    return p._replace(weights=packed, codes="nf4", block_size=BLOCK_SIZE, block_scales=scales)


def problem(case: Case, name: str) -> Projection:
    depth, widths = GROUPS[name]
    x = torch.randn(case.tokens, depth, device="cuda").bfloat16()
    _, weights, a, b = random_group(x, widths, case.adapters, case.dtype)
    slots = order = None
    if case.adapters == 1:
        a, b = [bank[0] for bank in a], [bank[0] for bank in b]
    else:
        slots = torch.randperm(case.tokens, device="cuda").int() % case.adapters
        order = slots.argsort().int()
    absent = [None] * len(widths)
    p = Projection(
        x, weights, absent, [], a, b, [2.0] * len(a), absent, absent, slots, order, case.dtype, x.dtype
    )
    return _with_a_random_nf4_base(p) if case.four_bits else p


def gemm_choices(p: Projection) -> list[Tiles | None]:
    tokens = len(p.x)
    if p.codes:  # each warp takes one block of scales at a time
        sizes = itertools.product((16, 32, 64), (2, 4, 8), (2, 3))
        return [Tiles(block_for(tokens), n, warps * BLOCK_SIZE, warps, stages) for n, warps, stages in sizes]
    if tokens <= 64:
        shapes = [
            (64, 128, 4, 6),
            (64, 128, 4, 4),
            (64, 128, 4, 5),
            (64, 256, 4, 4),
            (128, 64, 4, 5),
            (32, 128, 4, 6),
        ]
        return [None, *(Tiles(block_for(tokens), *shape) for shape in shapes)]
    shapes = [
        (128, 64, 64, 4, 6),
        (128, 128, 64, 4, 4),
        (64, 64, 128, 4, 5),
        (128, 128, 64, 8, 4),
        (64, 128, 64, 4, 6),
    ]
    return [None, *(Tiles(*shape) for shape in shapes)]


def adapter_choices(tokens: int) -> list[tuple[Tiles, int]]:
    shapes = [
        (256, 256, 4, 3, 8),
        (256, 128, 4, 4, 4),
        (256, 512, 4, 3, 0),
        (256, 256, 4, 3, 4),
        (128, 128, 4, 4, 0),
        (128, 128, 4, 2, 8),
    ]
    return [(Tiles(min(block_for(tokens), 32), *shape), splits) for *shape, splits in shapes]


def _compile(job: tuple[Case, str]) -> None:
    p = problem(*job)
    shipped = plan_projection(p, hardware(p.x.device))
    plans = [shipped._replace(gemm=gemm) for gemm in gemm_choices(p)]
    plans += [shipped._replace(adapters=tiles, splits=splits) for tiles, splits in adapter_choices(len(p.x))]
    for plan in plans:
        try:
            FewTokens(p, plan, hardware(p.x.device))(p)
        except OutOfResources:
            continue


class _Sweep:
    def __init__(self, case: Case, name: str) -> None:
        self.problems = [problem(case, name) for _ in range(COPIES)]
        self.shipped = plan_projection(self.problems[0], hardware(self.problems[0].x.device))
        self.want = project(self.problems[0])[-1]
        self.times: dict[Plan, float] = {}
        self.stream, self.pool, self.graph = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), None

    def time(self, plan: Plan) -> float:
        if plan not in self.times:
            launches = FewTokens(self.problems[0], plan, hardware(self.want.device))
            try:
                assert relative_error(launches(self.problems[0])[-1], self.want) < 1e-2, plan
            except OutOfResources:
                return float("inf")
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(self.stream):  # `torch.cuda.graph` would collect garbage each time
                graph.capture_begin(self.pool)
                for p in self.problems * 2:
                    launches(p)
                    p.x[0, :1].mul_(1)  # in a model, other kernels lie between
                graph.capture_end()
            self.graph = graph  # keeps the pool alive
            self.times[plan] = replay_ms(graph.replay) * 1e3 / (2 * COPIES)
        return self.times[plan]

    def best(self) -> Plan:
        tokens, gemms = len(self.problems[0].x), gemm_choices(self.problems[0])
        ranked = sorted((self.shipped._replace(gemm=gemm) for gemm in gemms), key=self.time)
        programs = (32, 66, 132, 264) if tokens <= 32 else (132, 264, 528)
        choices = itertools.product(adapter_choices(tokens), programs, ranked[:2])
        plans = [
            plan._replace(adapters=tiles, programs=n, splits=splits) for (tiles, splits), n, plan in choices
        ]
        return min([*ranked, *plans], key=self.time)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("log", nargs="?", type=Path, help="a file for every timing")
    parser.add_argument("--four-bits", action="store_true", help="sweep for an NF4 base")
    arguments = parser.parse_args()
    jobs = list(itertools.product(FOUR_BIT_CASES if arguments.four_bits else CASES, GROUPS))
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(_compile, jobs, chunksize=1)
    log = []
    for job in jobs:
        sweep = _Sweep(*job)
        best = sweep.best()
        print(
            *job[0],
            job[1],
            f"shipped {sweep.time(sweep.shipped):.1f} us, best {sweep.time(best):.1f} us:",
            *map(_short, best),
        )
        log += [
            " ".join(map(_short, (*job[0], job[1], f"{us:.1f}", *plan))) for plan, us in sweep.times.items()
        ]
    if arguments.log:
        arguments.log.write_text("\n".join(log))


def _short(item: object) -> str:
    return ",".join(map(str, item)) if isinstance(item, tuple) else str(item)


if __name__ == "__main__":
    main()
