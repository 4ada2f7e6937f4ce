"""Every kernel compiles, in every dtype, for cards that are not here, and fits their shared memory."""

import json
import sys

import pytest
import torch

from absent_cards import builds_of, pretend
from machine_code import overwrites_an_operand

KERNELS = (
    "route", "group_rows", "gather_matmul", "bank_gradient", "shrink", "delta", "base_gemm",
    "lookup", "sum_runs", "sum_parts", "routed_linear", "merge", "merge_backward", "count_owners",
    "place_states", "zero", "lay_out", "pack", "restore_nans", "tile_shrink", "sum_lows", "tile_expand",
    "gradient", "sum_gradients", "unpack",
)  # fmt: skip


def launch_embeddings_and_merges():
    from lora_fused_kernels.embedding.gpu import gradient, heads, lookup
    from lora_fused_kernels.merge.gpu import launches
    from lora_fused_kernels.merge.problem import Merge

    table, tokens = torch.empty(64, 4096, dtype=torch.bfloat16), torch.zeros(300, dtype=torch.int32)
    bank, x = torch.empty(4096, 2, 64).permute(1, 2, 0), table[:1].expand(300, -1).contiguous()
    lookup.lookup([table, table], [64, 64], 64, tokens.long(), None, tokens[:64], table.dtype)
    lookup.lookup([table, bank], [64, 128], 192, tokens, tokens, None, table.dtype)
    gradient.sum_rows(x, tokens, tokens, tokens, table)
    for own in (x, x.float()):
        heads.routed_linear(own, [own, own], [own[0], own[0]], tokens[:3], None, x[:, :300])
        heads.routed_linear(own[:60], [own, own], [], tokens[:3], None, x[:60, :300])
    long = x.new_empty(4096, 4096)
    heads.routed_linear(long, [long, long], [x[0], x[0]], tokens[:2], None, long)

    v, s = table.view(4, 16, 32, 128), torch.empty(4, 16, 32)
    pair, ragged = (
        Merge([v[0], v[1]], [s[0], s[1]], 1.0, v.dtype),
        Merge([v[0]], [s[0]], 1.0, v.dtype, None, tokens[:16], 16),
    )
    launches.merge(pair, pair.values[0], s[0], tokens > 0)
    launches.merge(ragged._replace(owners=None, indptr=tokens, sums=[s[0]], shift=s[0]), v[1], s[1], None)
    launches.merge_backward(ragged, v[0], s[0])


def launch_training(is_hopper):
    from lora_fused_kernels.lora import training
    from lora_problems import projection

    usual = {"row_length": 256, "ranks": (16, 16), "dtype": torch.bfloat16, "extras": True}
    # TF32 puts an operand in registers, as dropout does. So many adapters have their tokens sorted.
    in_registers = {"ranks": (16,) * 80, "dtype": torch.float16, "adapter_dtype": torch.float32}
    for rate, own in [(0.1, usual), (0.0, usual), *[(0.0, in_registers)] * is_hopper]:
        p = projection(tokens=512, depth=1024, widths=(1024, 256), device="cpu", **own)
        for each in (p.x, *p.a, *p.b):
            each.requires_grad_()
        outs = training.project(p._replace(dropouts=[rate] * 2))
        torch.autograd.backward(outs, outs)


def launch_stored_bases():
    from lora_fused_kernels.lora.gpu import projection as launches
    from lora_fused_kernels.lora.gpu.four_bits import unpacked
    from lora_problems import by_address, in_four_bits, projection

    for tokens, depth, dtype, nested in ((1, 96, torch.float16, False), (32, 1024, torch.bfloat16, True)):
        sizes = {"tokens": tokens, "depth": depth, "widths": (2304, 256), "dtype": dtype, "device": "cpu"}
        _, tabled, _tables = by_address(projection(ranks=(32, 32), **sizes), (8, 3))
        p = in_four_bits(tabled, nested=nested)[1]
        launches.project(p)
        unpacked(p.weights, p.four_bits, p.x, launches.hardware(p.x.device))
    banks = [weight.expand(3, -1, -1) for weight in tabled.weights]
    launches.project(tabled._replace(weights=banks, run_ends=torch.zeros(3, dtype=torch.int32)))


def build_everything(name):
    from lora_fused_kernels.gpu import routing
    from lora_fused_kernels.lora.gpu import gather_matmul, tuning
    from lora_fused_kernels.lora.gpu import projection as launches
    from lora_problems import by_address, projection

    built = pretend(name)
    tuning.gemm_pays = lambda depth, widths, columns: columns.card.has_gluon_gemm
    slots = torch.zeros(4, dtype=torch.int32)
    routing.route(slots.long(), slots > 0, 3, -3, wrap=True, what="token")
    routing.group_rows(slots)
    f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
    for dtype, adapter_dtype in ((f16, f16), (bf16, bf16), (f32, f32), (f16, f32), (bf16, f32)):
        sizes = {
            "depth": 1024,
            "widths": (2304, 256),
            "dtype": dtype,
            "adapter_dtype": adapter_dtype,
            "device": "cpu",
        }
        p = projection(tokens=32, form="separate", ranks=(16, 8), extras=True, **sizes)
        launches.project(p)
        launches.project(by_address(projection(tokens=32, ranks=(32, 32), **sizes), (8, 3), dtype)[1])
        if dtype == adapter_dtype:
            p = projection(ranks=(20, 20), extras=True, dtype=dtype, device="cpu")  # odd sizes, with gates
            launches.project(by_address(p, (8, 3))[1])
            p = projection(tokens=4096, row_length=64, ranks=(16, 16), **sizes)
            launches.project(by_address(p, (8, 3))[1]._replace(weights=p.weights * (dtype == f16)))
            low = p.x.new_empty(4096, 16)
            gather_matmul.gather_matmul(p.x, p.a[0], p.slots, p.order, low, low, 1.0, 0, dtype)
            gather_matmul.bank_gradient(low, p.x, p.slots, 2, f32)
    p = by_address(projection(tokens=64, ranks=(256, 256), **sizes), (200, 3), bf16)[1]
    launches.project(p._replace(slots=p.slots.view(-1, 2), order=None, strengths=torch.ones(32, 2)))
    launch_embeddings_and_merges()
    launch_stored_bases()
    launch_training(name == "sm_90")
    print(json.dumps(built))


@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942"])
@pytest.mark.slow
def test_every_kernel_builds(name):
    builds = builds_of(__file__, name)
    import triton

    from lora_fused_kernels.gpu.hardware import GLUON_RELEASES

    has_gemm = name == "sm_90" and triton.__version__.startswith(GLUON_RELEASES)
    optional = ["hopper_gemm"] * has_gemm + ["linear_by_row"] * (name in ("sm_90", "sm_100"))
    kernels = {f"lora_fused_{kernel}" for kernel in (*KERNELS, *optional)}
    assert {build.kernel for build in builds} == kernels
    assert all(build.has_binary and build.fits(name) for build in builds), builds
    assert not [build.kernel for build in builds if build.races]


@pytest.mark.parametrize("waits", [False, True])
def test_the_search_for_overwritten_operands_follows_a_loop(waits):
    lines = ["LDS.64 R6, [R0]", "HGMMA.64x8x8.F32.TF32 R24, R4, gdesc[UR16], R24, gsb0"]
    lines += [f"WARPGROUP.DEPBAR.LE gsb0, {int(not waits):#x}", "@P4 BRA 0x0", "EXIT"]
    sass = "\n".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(lines))
    assert overwrites_an_operand(sass) != waits


if __name__ == "__main__":
    build_everything(sys.argv[1])
