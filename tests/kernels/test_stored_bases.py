"""Projections whose base has 4-bit weights, or a weight for each run of tokens, against float64."""

import random

import pytest
import torch

from lora_fused_kernels.lora import projection as op
from lora_fused_kernels.lora.four_bits import CODES, FourBits
from lora_fused_kernels.lora.grouped import grouped_linear
from lora_problems import by_address, expected, in_four_bits, projection
from support import DEVICE, needs_gpu, randn, rms_error

pytest.importorskip("triton")
from lora_fused_kernels.gpu.hardware import hardware
from lora_fused_kernels.lora.gpu import four_bits, tuning

pytestmark = pytest.mark.usefixtures("kernels")
every_half = pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)])


def assert_precise(outs, p):
    for got, eager, want in zip(outs, expected(p), expected(p, torch.float64), strict=True):
        assert got.dtype == p.out_dtype and rms_error(got, want) <= 2 * rms_error(eager, want)


PROCESSORS = hardware(torch.device(DEVICE)).processors
FOUR_BITS = {
    "siblings with biases": ({"tokens": 5, "depth": 192, "extras": True}, {}),
    "one token": ({"tokens": 1, "depth": 64, "widths": (9,), "form": "dense"}, {"nested": False}),
    "several tiles of tokens": ({"tokens": 37, "depth": 96, "widths": (40,)}, {"codes": "fp4"}),
    "eight steps at a time": ({"tokens": 20, "depth": 352, "widths": (24 * PROCESSORS,)}, {}),
    "small blocks": ({"tokens": 9, "depth": 640, "widths": (33,)}, {"block_size": 32}),
    "blocks across rows": ({"tokens": 3, "depth": 320}, {"block_size": 4096, "storage": torch.bfloat16}),
}


@every_half
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("case", FOUR_BITS)
def test_four_bits(case, in_place, dtype, monkeypatch):
    monkeypatch.setattr(tuning, "reads_base_as_stored", lambda *_: in_place)
    monkeypatch.setattr("lora_fused_kernels.gpu.launching._remembered", {})
    sizes, storage = FOUR_BITS[case]
    plain, stored = in_four_bits(projection(dtype=dtype, adapter_dtype=torch.float32, **sizes), **storage)
    assert_precise(op.project(*stored), plain)


@needs_gpu
@every_half
@pytest.mark.parametrize("tokens", [1, 8, 16, 32, 64, 300])
@pytest.mark.parametrize(
    ("depth", "widths"), [(4096, (4096, 1024, 1024)), (4096, (14336,) * 2), (14336, (4096,))]
)
def test_four_bits_model_sized(depth, widths, tokens, dtype):
    plain, stored = in_four_bits(projection(tokens, depth, widths, ranks=(16,) * 8, dtype=dtype))
    assert_precise(outs := op.project(*stored), plain)
    assert all(map(torch.equal, outs, op.project(*stored)))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("codes", CODES)
def test_unpacking_is_bitsandbytes_own(codes, nested):
    library = pytest.importorskip("bitsandbytes.functional")
    packed, state = library.quantize_4bit(randn(70, 256), compress_statistics=nested, quant_type=codes)
    scales = (
        [state.state2.absmax, state.absmax, state.state2.code, state.offset] if nested else [state.absmax]
    )
    stored, x, want = (
        FourBits(codes, state.blocksize, scales),
        randn(1, 256),
        library.dequantize_4bit(packed, state),
    )
    for got in (
        *four_bits.unpacked([packed], stored, x, hardware(x.device)),
        stored.unpacked(packed, scales, 256, x.dtype),
    ):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


def run_ptx(program, packed):
    """The few instructions of the look-up, as NVIDIA's manual defines them."""

    def permute(first, second, selector):
        source = (second << 32 | first).to_bytes(8, "little")
        nibbles = [selector >> shift & 15 for shift in range(0, 16, 4)]
        return int.from_bytes(
            [source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in nibbles], "little"
        )

    def by_truth_table(a, b, c, table):
        return sum(
            (table >> (4 * (a >> i & 1) + 2 * (b >> i & 1) + (c >> i & 1)) & 1) << i for i in range(32)
        )

    meanings = {
        "and.b32": int.__and__,
        "shr.u32": int.__rshift__,
        "prmt.b32": permute,
        "lop3.b32": by_truth_table,
    }
    registers = {"$4": int.from_bytes(packed, "little")}
    for step in program.strip("{ ;}").split(";")[1:]:
        name, out, *sources = step.replace(",", " ").split()
        registers[out] = meanings[name](*(registers[s] if s in registers else int(s, 0) for s in sources))
    return [registers[f"${i}"] for i in range(4)]


def test_the_ptx_looks_each_nibble_up():
    draw = random.Random(0)
    entries = draw.sample(range(2**16), 16)
    for packed in (draw.randbytes(4) for _ in range(300)):
        want = [entries[byte >> 4] | entries[byte & 15] << 16 for byte in packed]
        assert run_ptx(four_bits.look_up_in_ptx(entries), packed) == want


def in_runs(counts, depth, width, dtype, transposed=False):
    """The result, eager's and float64's."""
    sizes = {"tokens": sum(counts), "depth": depth, "widths": (width,), "start": "addend", "dtype": dtype}
    p, tabled, _tables = by_address(
        projection(ranks=(8,) * 3, adapter_dtype=torch.float32, **sizes), (8, 3, 5)
    )
    bank = randn(len(counts), depth, width, dtype=dtype).mT * depth**-0.5
    bank, ends = (
        bank if transposed else bank.contiguous(),
        torch.tensor(counts, device=DEVICE).cumsum(0).int(),
    )

    def reference(dtype):
        base = torch.cat(
            [x.to(dtype) @ own.to(dtype).T for x, own in zip(p.x.split(counts), bank, strict=True)]
        )
        return base, *expected(p._replace(addends=[base]), None if dtype == p.out_dtype else dtype)

    (_, eager), (base, want) = reference(dtype), reference(torch.float64)
    assert rms_error(grouped_linear(p.x, bank, ends), base) <= torch.finfo(dtype).eps
    (got,) = op.project(*tabled._replace(addends=[], weights=[bank], run_ends=ends, order=None))
    assert rms_error(got, want) <= 2 * rms_error(eager, want)


@every_half
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("counts", [[0, 0, 1, 0, 0], [3, 0, 17, 16, 0, 1, 0], [70, 5]])
def test_runs(counts, transposed, dtype):
    in_runs(counts, 40, 72, dtype, transposed)


@needs_gpu
@every_half
@pytest.mark.parametrize("tokens", [8, 256, 8192])
def test_runs_model_sized(tokens, dtype):
    in_runs(torch.randint(128, (tokens,)).bincount(minlength=128).tolist(), 2048, 1536, dtype)


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="this torch has no grouped_mm")
def test_long_runs_go_to_the_library(monkeypatch):
    monkeypatch.setattr(tuning, "reads_base_as_stored", lambda *_: False)
    monkeypatch.setattr("lora_fused_kernels.gpu.launching._remembered", {})
    in_runs([30, 0, 20], 40, 72, torch.bfloat16 if DEVICE == "cuda" else torch.float16)
