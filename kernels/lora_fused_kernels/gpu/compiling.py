"""Keeping a fault of Triton's LLVM out of our kernels. With Triton 3.6 it gave a wrong shrink.

Its vectoriser pairs unrelated index sums, and may mark a lane that nothing reads as never overflowing. The
backend holds such a pair in one 64-bit register, where that lane's overflow then corrupts the other.
"""

import functools
import re
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend

_NEVER_OVERFLOWS = re.compile(r"\b(shl|mul|add|sub)(?: nuw| nsw)+(?= <\d+ x i32>)")


def allow_overflow_in_vectors() -> None:
    """Triton has no option for one kernel's LLVM passes. Other libraries' kernels are left as they are."""
    plain = CUDABackend.make_ptx

    @functools.wraps(plain)
    def make_ptx(self: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        if "@lora_fused_" in source:
            source = _NEVER_OVERFLOWS.sub(r"\1", source)
        return plain(self, source, *args, **kwargs)

    CUDABackend.make_ptx = make_ptx
