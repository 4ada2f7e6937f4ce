"""One cheap guard for all of a layer's banks and tables.

Dynamo checks each tensor on each call, which at decode sizes can take longer than the GPU's work. These
tensors are ours alone, and are replaced only when the banks are filled. A description made then says all that
Dynamo would check.
"""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._compat.dynamo import guarded_constants, guarded_tensor
from .routing import Operands

_DESCRIPTION = "._lora_fused.operands.description"


def described(operands: Operands) -> Operands:
    tensors = [
        (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in operands if isinstance(t, Tensor)
    ]
    return operands._replace(description=sys.intern(str(tensors)))


def guard_description(operands: Operands) -> None:
    """Dynamo guards only a value that the traced code depends on."""
    assert not operands.description or operands.description.startswith("[")


def guards_to_keep(guards: Sequence[Any]) -> list[bool]:
    covered = {
        name.rpartition(".")[0]
        for name, value in guarded_constants(guards)
        if name.endswith(_DESCRIPTION) and value
    }
    return [guarded_tensor(guard).rpartition(".")[0] not in covered for guard in guards]
