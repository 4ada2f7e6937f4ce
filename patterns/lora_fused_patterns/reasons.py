"""Why a rule leaves a place as it was, and what its author can change."""

from dataclasses import dataclass, replace

import torch
from torch import fx


@dataclass(frozen=True)
class Reason:
    text: str
    advice: str
    node: fx.Node | None = None  # the step that is in the way, if that is not the place's last

    def at(self, node: fx.Node) -> "Reason":
        return replace(self, node=node)


NOTHING_TO_DO = "Nothing: it runs as it would under the plain compiler."

CHANGED = Reason(
    "an input is changed in place between its first and its last step",
    "Move that write before or after these steps, or write to a clone.",
)
LATE = Reason(
    "an input is ready only after the first result is needed",
    "Compute all of its inputs before its first step.",
)
OVER_BUDGET = Reason(
    "it is too large an expression to tell whether it is a merge",
    "If it is one, merge fewer states at a time, or stack them. If not, nothing.",
)
MODE_CHANGES = Reason(
    "autocast or the grad mode changes inside it",
    "Put all of its steps inside the same `with` block.",
)
INSIDE_A_CALL = Reason(
    "an operand is made inside a larger operation",
    "Compute that operand in a statement of its own.",
)
OTHER_DEVICE = Reason("an operand is on another device", "Move all of its tensors to one device beforehand.")
FLOAT64_ON_XLA = Reason("XLA devices have no float64 kernels", "Use float32 or bfloat16.")

OTHER_ADDEND = Reason(
    "it is added to a tensor of another kind",
    "Add it to a floating-point tensor on the same device.",
)
USED_ELSEWHERE = Reason(
    "the rank-sized product is also used elsewhere",
    "Remove the other use, such as a hook or a logged value, or let it compute a product of its own.",
)
MODE_BETWEEN_MATMULS = Reason(
    "autocast or the grad mode changes between its two matmuls", MODE_CHANGES.advice
)
OVERLAPPING_WINDOWS = Reason("its first convolution has overlapping or padded windows", NOTHING_TO_DO)
BIAS_BETWEEN = Reason(
    "a bias is added between its two matmuls",
    "If this is an adapter, drop A's bias, or multiply it by B once and give that to B as a bias.",
)
MULTIPLIED_OUT = Reason(
    "B and A are multiplied into a full matrix before the input meets them",
    "Apply them to the input in turn, as in x @ W.T + (x @ A.T) @ B.T.",
)
SEVERAL_INDICES = Reason(
    "its matrices are picked by several indices at once",
    "Flatten those axes of the bank, and pick with one index, as in bank.flatten(0, 1)[i * n + j].",
)
MIXED_BANK = Reason(
    "each token's matrix is a weighted sum of the bank's, and not one of them",
    "Pick each token's top k adapters, and weigh their results.",
)
FURTHER_FACTOR = Reason(
    "its einsum holds a further factor, or a repeated one, that the kernel cannot apply",
    "Take that factor out of the einsum, and multiply the input or the result by it.",
)
FURTHER_AXIS = Reason(
    "its picked matrices meet an axis other than tokens, inputs and outputs, or the tokens are summed",
    "Give each token one matrix: fold heads into the tokens and the index, and sum in a step of its own.",
)

MAX_NORM = Reason(
    "max_norm rewrites the table's rows in place on each call",
    "Drop max_norm, and renormalise the table after each optimiser step.",
)
SPARSE = Reason(
    "sparse=True asks for a sparse gradient, and ours is dense",
    "Set sparse=False, with an optimiser that takes dense gradients.",
)

MASK_WITHIN_ROWS = Reason(
    "its mask varies along the embedding's width",
    "Choose whole rows, with a mask whose last axis is 1.",
)
MASKS_NOT_OPPOSITE = Reason(
    "two masked look-ups are added, and their masks are not known to be opposites",
    "Write torch.where(mask, first, second), or use ~mask for the second.",
)
ROWS_ADDED = Reason(
    "rows are added into a copy of the table, and not replaced",
    "Replace them: table.index_copy(0, index, table[index] + rows), if no index repeats.",
)
ROWS_USED_ELSEWHERE = Reason(
    "the rows of a table that trains are also used elsewhere, so it would get two gradients",
    "Remove the other use, or let it read the chosen rows.",
)
OTHER_TABLE = Reason(
    "one of its tables is not a floating-point tensor on the result's device",
    "Convert that table once, beforehand.",
)

WEIGHTS_DIFFER = Reason(
    "it weighs states by exponentials, but does not divide by exactly the sum of those weights",
    "If it is a merge, drop any epsilon or clamp from the divisor: a fused merge handles empty states.",
)
OTHER_STATE = Reason(
    "a state is a number, or a tensor of another kind",
    "Give every state as floating-point tensors on one device.",
)
HALF_WRITTEN = Reason(
    "its result is read while it is half written",
    "Read the result after the last write, or merge out of place.",
)


def not_plain(kind: type) -> Reason:
    return Reason(
        f"an operand is a {kind.__name__}, not a plain tensor",
        "Keep that operand a dense torch.Tensor. Only an adapter's base weight may be quantised.",
    )


def no_kernel(device: torch.device, dtype: torch.dtype | None) -> Reason:
    return Reason(
        f"there is no kernel for {f'{dtype} on ' if dtype else ''}this {device.type} device",
        "Use float32 or a half precision, on a device that `lora-fused doctor` lists kernels for.",
    )


def too_many(what: str, count: int, holder: str, most: int, advice: str = NOTHING_TO_DO) -> Reason:
    return Reason(f"{what.format(count)}, and {holder} at most {most}", advice)


def rounded(dtype: torch.dtype) -> Reason:
    return Reason(
        f"an intermediate result is rounded to {dtype} on purpose",
        "Remove that cast, or cast only the final result.",
    )


def between_matmuls(operation: str) -> Reason:
    return Reason(
        f"{operation} lies between its two matmuls",
        "If this is an adapter, keep only scales and masks between A and B. If not, nothing.",
    )


def changed_once_picked(operation: str) -> Reason:
    return Reason(
        f"{operation} changes its matrices after they are picked",
        "Apply that step to the bank, and pick from the result.",
    )


def rule_failed(error: Exception) -> Reason:
    return Reason(
        f"the rule failed with {type(error).__name__}: {error}",
        "This is a fault of lora_fused. Pass options={'strict': True} for the traceback.",
    )
