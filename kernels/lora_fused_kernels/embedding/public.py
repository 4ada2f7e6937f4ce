"""The embedding ops as users call them: argument checks around `lookup` and `sum_rows`."""

from torch import Tensor

from ..arguments import check_int, check_shape, check_tensor
from ..library import FLOAT_DTYPES, INDEX_DTYPES
from ..routing import ERROR, route
from .gradient import gradient_divisors, sum_rows
from .lookup import lookup


def bgmv_embed(
    tokens: Tensor, embed_tokens_all: Tensor, embed_tokens_base: Tensor, token_indices: Tensor
) -> Tensor:
    """`embed_tokens_all[token_indices, tokens]`, or the base table's row where the index is -1.

    `token_indices` has the shape of `tokens`, or broadcasts to it. The result has the base table's dtype.
    """
    first = "tokens", tokens
    check_tensor("tokens", tokens, INDEX_DTYPES, first)
    check_tensor("embed_tokens_all", embed_tokens_all, FLOAT_DTYPES, first)
    check_tensor("embed_tokens_base", embed_tokens_base, FLOAT_DTYPES, first)
    check_tensor("token_indices", token_indices, INDEX_DTYPES, first)
    check_shape("embed_tokens_base", embed_tokens_base, ("vocabulary", "width"))
    check_shape("embed_tokens_all", embed_tokens_all, ("adapters", *embed_tokens_base.shape))
    sizes = zip(token_indices.shape, tokens.shape, strict=False)
    if token_indices.dim() != tokens.dim() or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"token_indices: expected the shape of tokens, {list(tokens.shape)}, or 1 in place of a size, "
            f"got {list(token_indices.shape)}"
        )
    tables, slots = [embed_tokens_base, embed_tokens_all], token_indices.expand_as(tokens).reshape(-1)
    rows: Tensor = lookup(tables, 0, tokens.reshape(-1), slots, None, None, embed_tokens_base.dtype)[0]
    return rows.view(*tokens.shape, rows.shape[1])


def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`weight[indices]`, as ATen's `embedding`. Its gradient is `embedding_backward`'s."""
    check_tensor("weight", weight, FLOAT_DTYPES, ("weight", weight))
    check_tensor("indices", indices, INDEX_DTYPES, ("weight", weight))
    check_shape("weight", weight, ("vocabulary", "width"))
    _check_options(padding_idx, sparse)
    tokens, divisors = indices.reshape(-1), None
    if weight.requires_grad:
        divisors = _divisors(tokens, weight.shape[0], padding_idx, scale_grad_by_freq)
    rows: Tensor = lookup([weight], 0, tokens, None, None, divisors, weight.dtype)[0]
    return rows.view(*indices.shape, weight.shape[1])


def embedding_backward(
    grad_outputs: Tensor,
    indices: Tensor,
    num_weights: int,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The table's dense gradient, [num_weights, width]. It is summed in float32, in a fixed order."""
    first = "grad_outputs", grad_outputs
    check_tensor("grad_outputs", grad_outputs, FLOAT_DTYPES, first)
    check_tensor("indices", indices, INDEX_DTYPES, first)
    check_shape("grad_outputs", grad_outputs, (*indices.shape, "width"))
    check_int("num_weights", num_weights)
    _check_options(padding_idx, sparse)
    tokens = indices.reshape(-1)
    keys = route(tokens, None if padding_idx < 0 else tokens != padding_idx, num_weights, ERROR, "token")
    divisors = _divisors(tokens, num_weights, -1, scale_grad_by_freq)
    rows = grad_outputs.reshape(tokens.shape[0], grad_outputs.shape[-1])
    table: Tensor = sum_rows(rows, keys, divisors, num_weights, grad_outputs.dtype)
    return table


def _divisors(tokens: Tensor, count: int, padding_idx: int, by_frequency: bool) -> Tensor | None:
    if padding_idx < 0 and not by_frequency:
        return None
    divisors: Tensor = gradient_divisors(tokens, count, padding_idx, bool(by_frequency))
    return divisors


def _check_options(padding_idx: int, sparse: bool) -> None:
    check_int("padding_idx", padding_idx, lowest=None)
    if sparse:
        raise ValueError("sparse: only dense gradients are supported; torch's own embedding has sparse ones")
