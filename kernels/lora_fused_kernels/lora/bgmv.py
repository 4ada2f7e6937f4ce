"""The bgmv ops as users call them: argument checks around `gather_matmul`."""

import torch
from torch import Tensor

from ..arguments import check_int, check_shape, check_tensor
from ..library import FLOAT_DTYPES, INDEX_DTYPES
from ..routing import MINUS_ONE, group_rows, route, worth_grouping
from .gather_matmul import gather_matmul


def bgmv(inputs: Tensor, loras: Tensor, idxs: Tensor) -> Tensor:
    """`out[t] = loras[idxs[t]] @ inputs[t]`, and zeros where the index is -1.

    `loras` is [adapters, out, in] or [adapters, 1, out, in]. The result has the dtype of `inputs`.
    """
    bank = _checked_bank(inputs, loras, "loras", idxs, "idxs")
    return _multiply(inputs, bank, idxs, bank.shape[1], inputs.dtype)


def bgmv_shrink(
    inputs: Tensor, lora_b_weights: Tensor, lora_indices_tensor: Tensor, scaling: float = 1.0
) -> Tensor:
    """`scaling * bgmv(inputs, lora_b_weights, lora_indices_tensor)`, rounded once."""
    bank = _checked_bank(inputs, lora_b_weights, "lora_b_weights", lora_indices_tensor, "lora_indices_tensor")
    if not isinstance(scaling, (int, float)):
        raise TypeError(f"scaling: expected a Python number, got {type(scaling).__name__}")
    return _multiply(inputs, bank, lora_indices_tensor, bank.shape[1], inputs.dtype, scale=scaling)


def bgmv_expand(
    inputs: Tensor,
    lora_b_weights: Tensor,
    output_tensor: Tensor,
    lora_indices_tensor: Tensor,
    add_inputs: bool = True,
) -> Tensor:
    """A new tensor of `output_tensor`'s width and dtype: the product, padded with zeros or cut to that width.

    With `add_inputs`, `output_tensor` is added; a single row on either side is added to every row.
    """
    bank = _checked_bank(inputs, lora_b_weights, "lora_b_weights", lora_indices_tensor, "lora_indices_tensor")
    _check_output(output_tensor, inputs)
    return _expand(inputs, bank, output_tensor, lora_indices_tensor, 0, output_tensor.shape[1], add_inputs)


def bgmv_expand_slice(
    inputs: Tensor,
    lora_b_weights: Tensor,
    output_tensor: Tensor,
    lora_indices_tensor: Tensor,
    slice_offset: int,
    slice_size: int,
    add_inputs: bool = True,
) -> Tensor:
    """As `bgmv_expand`, with the product in the `slice_size` columns from `slice_offset` on."""
    bank = _checked_bank(inputs, lora_b_weights, "lora_b_weights", lora_indices_tensor, "lora_indices_tensor")
    _check_output(output_tensor, inputs)
    check_int("slice_offset", slice_offset)
    check_int("slice_size", slice_size)
    if slice_offset + slice_size > output_tensor.shape[1]:
        raise ValueError(
            f"slice_offset + slice_size: expected at most output_tensor's width, {output_tensor.shape[1]}, "
            f"got {slice_offset} + {slice_size}"
        )
    return _expand(inputs, bank, output_tensor, lora_indices_tensor, slice_offset, slice_size, add_inputs)


def _expand(
    inputs: Tensor, bank: Tensor, output: Tensor, indices: Tensor, offset: int, size: int, add: bool
) -> Tensor:
    addend = None
    if add:
        if inputs.shape[0] == 1:
            inputs = inputs.expand(output.shape[0], -1)
        addend = output.expand(inputs.shape[0], -1)
    return _multiply(inputs, bank[:, :size], indices, output.shape[1], output.dtype, addend, offset)


def _multiply(
    inputs: Tensor,
    bank: Tensor,
    indices: Tensor,
    width: int,
    out_dtype: torch.dtype,
    addend: Tensor | None = None,
    offset: int = 0,
    scale: float = 1.0,
) -> Tensor:
    slots = route(indices, None, bank.shape[0], MINUS_ONE)
    order = group_rows(slots) if worth_grouping(indices.shape[0], 1) else None
    dtype = torch.promote_types(torch.promote_types(inputs.dtype, bank.dtype), out_dtype)
    out: Tensor = gather_matmul(inputs, bank, slots, order, addend, scale, offset, width, dtype, out_dtype)
    return out


def _checked_bank(inputs: Tensor, bank: Tensor, bank_name: str, indices: Tensor, indices_name: str) -> Tensor:
    check_tensor("inputs", inputs, FLOAT_DTYPES, ("inputs", inputs))
    check_tensor(bank_name, bank, FLOAT_DTYPES, ("inputs", inputs))
    check_tensor(indices_name, indices, INDEX_DTYPES, ("inputs", inputs))
    check_shape("inputs", inputs, ("tokens", "in"))
    tokens, depth = inputs.shape
    matrices = bank[:, 0] if bank.dim() == 4 and bank.shape[1] == 1 else bank
    if matrices.dim() != 3 or matrices.shape[2] != depth:
        raise ValueError(
            f"{bank_name}: expected the shape [adapters, out, {depth}] or [adapters, 1, out, {depth}], "
            f"got {list(bank.shape)}"
        )
    check_shape(indices_name, indices, (tokens,))
    return matrices


def _check_output(output: Tensor, inputs: Tensor) -> None:
    check_tensor("output_tensor", output, FLOAT_DTYPES, ("inputs", inputs))
    tokens = inputs.shape[0]
    if output.dim() != 2 or not (output.shape[0] == tokens or output.shape[0] == 1 or tokens == 1):
        raise ValueError(
            f"output_tensor: expected the shape [{tokens}, width] or [1, width], got {list(output.shape)}"
        )
