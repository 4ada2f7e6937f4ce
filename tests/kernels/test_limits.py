"""Each matmul kernel finds tiles that fit a card's shared and tensor memory. `BUILDS=all` tries far more."""

import itertools
import json
import os
import sys

import pytest
import torch

from absent_cards import builds_of, pretend

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
IS_WHOLE = os.environ.get("BUILDS") == "all"
# float16 with float32 adapters takes most room, since each product is three in TF32.
DTYPES = [(F16, F32), *[(F16, F16), (BF16, BF16), (BF16, F32), (F32, F32)] * IS_WHOLE]
WIDTHS = [(1024, 256, 256), *[(1024,)] * IS_WHOLE]


def train(rank, dropout, **sizes):
    from lora_fused_kernels.lora import training
    from lora_problems import projection

    p = projection(tokens=512, row_length=256, start="addend", ranks=(rank, rank), **sizes)
    for each in (p.x, *p.a, *p.b):
        each.requires_grad_()
    sum(out.sum() for out in training.project(p._replace(dropouts=[dropout] * p.siblings))).backward()


def infer(rank, tokens, **sizes):
    from lora_fused_kernels.lora.gpu import gather_matmul
    from lora_fused_kernels.lora.gpu import projection as launches
    from lora_problems import projection

    p = projection(tokens=tokens, ranks=(rank, rank), **sizes)
    launches.project(p._replace(weights=p.weights * (tokens <= 64)))
    low, wide = (p.x.new_empty(tokens, width) for width in (rank, p.widths[0]))
    for x, bank, out in ((p.x, p.a[0], low), (low, p.b[0], wide)):
        gather_matmul.gather_matmul(x, bank, p.slots, p.order, None, out, 1.0, 0, p.adapter_dtype)
    gather_matmul.bank_gradient(low, p.x, p.slots, 2, p.out_dtype)


def launch_all(target):
    builds = pretend(target)
    for (dtype, adapter_dtype), widths in itertools.product(DTYPES, WIDTHS):
        sizes = {
            "depth": 1024,
            "widths": widths,
            "dtype": dtype,
            "adapter_dtype": adapter_dtype,
            "device": "cpu",
        }
        for case in itertools.product((16, 32, 64, 512), (0.0, 0.1)) if IS_WHOLE else [(32, 0.0), (512, 0.0)]:
            train(*case, **sizes)
        for case in itertools.product((16, 64, 512), (32, 4096)) if IS_WHOLE else [(512, 32)]:
            infer(*case, **sizes)
    print(json.dumps(builds))


@pytest.mark.parametrize("target", ["sm_89", "sm_100", "gfx942", *["sm_86", "sm_90", "sm_120"] * IS_WHOLE])
@pytest.mark.slow
def test_every_launch_comes_to_fit(target):
    builds = builds_of(__file__, target)
    last = {build.kernel: build for build in builds}
    assert {"lora_fused_gradient", "lora_fused_delta", "lora_fused_gather_matmul"} <= last.keys()
    assert all(build.fits(target) for build in last.values())
    assert not [build.kernel for build in builds if build.races]


if __name__ == "__main__":
    launch_all(sys.argv[1])
