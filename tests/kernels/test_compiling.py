"""LLVM must not be told that a vector's lanes never overflow, in our kernels alone."""

import pytest

pytest.importorskip("triton")

LINES = [
    "%2 = shl nuw nsw <2 x i32> %1, <i32 31, i32 1>",
    "%3 = add nsw <16 x i32> %a, %b",
    "%4 = shl nuw i32 %c, 1",
]


@pytest.mark.parametrize("name", ["lora_fused_pack", "triton_poi_fused_0"])
def test_only_our_vectors_lose_their_flags(name, monkeypatch):
    from lora_fused_kernels.gpu import compiling

    monkeypatch.setattr(compiling.CUDABackend, "make_ptx", lambda self, source, *_: source)
    compiling.allow_overflow_in_vectors()
    head = f"define ptx_kernel void @{name}() {{"
    _, *lines = compiling.CUDABackend.make_ptx(None, "\n".join([head, *LINES]), {}).splitlines()
    ours = ["%2 = shl <2 x i32> %1, <i32 31, i32 1>", "%3 = add <16 x i32> %a, %b", LINES[2]]
    assert lines == (ours if name.startswith("lora_fused_") else LINES)
