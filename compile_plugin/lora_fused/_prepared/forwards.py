"""What a prepared layer computes, by row. It is right under any backend, and our pass fuses it."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_fused_kernels.embedding.heads import routed_linear

from .._compat import peft
from .routing import Operands, Routing, SavedLinears, SavedWeights, TokenRows


def entries_in_a_row(x: Tensor, rows: int, routing: Routing) -> int:
    """How many of x's leading entries belong to each row. Patches or an expert's tokens could be anyone's."""
    if rows == 1 or x.shape[0] == rows:
        return x.shape[0] // rows
    for sequence in routing.sequences:
        if x.dim() == 1 + x.is_floating_point() and x.shape[0] == rows * sequence.shape[1]:
            return sequence.shape[1]
    raise ValueError(
        f"adapter_names: it has length {rows}, but a layer's input has shape {tuple(x.shape)}; "
        "expected the batch on its first axis"
    )


def _by_row(x: Tensor, routing: Routing) -> Tensor:
    """[rows, tokens] for tokens, and [rows, tokens, features] for activations."""
    rows = routing.slots[0].shape[0]
    if rows != 1:
        entries_in_a_row(x, rows, routing)
    return x.reshape(rows, -1, x.shape[-1]) if x.is_floating_point() else x.reshape(rows, -1)


def _own(bank: Tensor, slots: Tensor) -> Tensor:
    """Masking the matrices, not the product, keeps a NaN from the other rows' gradients too."""
    return torch.where((slots >= 0)[:, None, None], bank[slots], 0)


def _scale(operands: Operands, routing: Routing, column: int, slots: Tensor) -> Tensor:
    scale = operands.scales[slots][:, None, None]
    return (
        scale if routing.weights is None else scale * routing.weights[column].to(slots.device)[:, None, None]
    )


def _dropped(tokens: Tensor, rates: Tensor | float, slots: Tensor) -> Tensor:
    if not isinstance(rates, Tensor):
        return F.dropout(tokens, rates) if rates else tokens
    rate = rates[slots][:, None, None]
    keep = torch.rand_like(tokens, dtype=rate.dtype) >= rate
    return (tokens * torch.where(keep, 1 / (1 - rate), 0)).to(tokens.dtype)


def _with_dora(
    layer: Any, total: Tensor, delta: Tensor, dropped: Tensor | None, operands: Operands, slots: Tensor
) -> Tensor:
    """Scales each output but for its bias by magnitude / norm. With dropout, the change sees the mask."""
    assert operands.magnitudes is not None and operands.norms is not None
    norms, bias = operands.norms[slots], getattr(layer.get_base_layer(), "bias", None)
    scale, bias = (
        torch.where(norms < 0, 1, operands.magnitudes[slots] / norms)[:, None],
        0 if bias is None else bias,
    )
    by_row = total.reshape(delta.shape)
    if dropped is not None:
        out = by_row + (scale - 1) * (layer.base_layer(dropped) - bias) + scale * delta
    else:
        out = ((by_row + delta).to(total.dtype).to(scale.dtype) - bias) * scale + bias
    return out.to(total.dtype).reshape(total.shape)


def linear_lora(layer: Any, x: Tensor, base: Tensor, operands: Operands, routing: Routing) -> Tensor:
    if x.numel() == 0:
        return base
    tokens, total = _by_row(x, routing).to(operands.a.dtype), base
    for column, on_any_device in enumerate(routing.slots):
        slots = on_any_device.to(x.device)
        scale, kept = _scale(operands, routing, column, slots), _dropped(tokens, operands.dropout, slots)
        delta = kept @ _own(operands.a, slots).mT @ _own(operands.b, slots).mT
        if operands.norms is None:
            total = total + (delta * scale).reshape(base.shape)
        else:
            dropped = None if kept is tokens else kept.to(x.dtype)
            total = _with_dora(layer, total, delta * scale, dropped, operands, slots)
        if operands.bias is not None:
            bias = _own(operands.bias[:, None], slots) * scale
            total = total + bias.expand(-1, tokens.shape[1], -1).reshape(base.shape)
    return total.to(base.dtype)


def embedding_lora(layer: Any, x: Tensor, base: Tensor, operands: Operands, routing: Routing) -> Tensor:
    if x.numel() == 0:
        return base
    tokens, total = _by_row(x, routing), base
    tokens = tokens.masked_fill(tokens < 0, operands.a.shape[2])  # an error, where indexing would wrap
    padding, embed_scale = layer.get_base_layer().padding_idx, peft.embed_scale(layer)
    for column, on_any_device in enumerate(routing.slots):
        slots = on_any_device.to(x.device)
        low = operands.a[slots[:, None], :, tokens] * _scale(operands, routing, column, slots)
        low = torch.where((slots >= 0)[:, None, None], low if embed_scale is None else low * embed_scale, 0)
        if padding is not None and low.requires_grad:
            low = torch.where((tokens == padding)[..., None], low.detach(), low)
        total = total + (low.to(operands.b.dtype) @ _own(operands.b, slots).mT).reshape(base.shape)
    return total.to(base.dtype)


def scaled_like(embedding: Any, rows: Tensor) -> Tensor:
    """Gemma's and BART's embeddings multiply what they look up."""
    scale = getattr(embedding, "embed_scale", None)
    if scale is None:
        return rows
    return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)


def _entries(saved: SavedWeights, routing: Routing) -> Tensor:
    """Which weight each row uses. At most one of a row's adapters has any but the original."""
    assert saved.entries is not None
    first, *others = (saved.entries[slots.to(saved.entries.device)] for slots in routing.slots)
    for entries in others:
        first = torch.where(entries != saved.entries[-1], entries, first)
    return first


def saved_embedding(original: Any, x: Tensor, saved: SavedWeights, routing: Routing) -> Tensor:
    rows = F.embedding(x, saved.weights[0], original.padding_idx)
    if saved.entries is not None and x.numel():
        entries = _entries(saved, routing)[:, None].expand_as(_by_row(x, routing)).reshape(*x.shape, 1)
        for entry, weight in enumerate(saved.weights[1:], 1):
            rows = torch.where(entries == entry, F.embedding(x, weight, original.padding_idx), rows)
    return scaled_like(original, rows)


def saved_linear(x: Tensor, saved: SavedWeights, routing: Routing) -> Tensor:
    """Plain PyTorch cannot choose a weight by a tensor without reading them all, so this calls the op."""
    if saved.entries is None or x.numel() == 0:
        return F.linear(x, saved.weights[0], saved.biases[0] if saved.biases else None)
    dtype, device = saved.weights[0].dtype, x.device.type
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    tokens = _by_row(x, routing).flatten(0, 1).to(dtype)
    out: Tensor = routed_linear(
        tokens, list(saved.weights), list(saved.biases), _entries(saved, routing), dtype
    )
    return out.view(*x.shape[:-1], out.shape[1])


class _RoutedHead:
    """What a head's forward gets as `self`: the original, with routed linear layers."""

    def __init__(self, original: nn.Module, linears: SavedLinears, routing: Routing) -> None:
        self._original, self._linears, self._routing = original, linears, routing

    def __getattr__(self, name: str) -> Any:
        if name in self._linears:
            return functools.partial(saved_linear, saved=self._linears[name], routing=self._routing)
        return getattr(self._original, name)


def saved_head(original: nn.Module, linears: SavedLinears, routing: Routing, args: Any, kwargs: Any) -> Any:
    head = _RoutedHead(original, linears, routing)
    if type(original) is not nn.Sequential:
        return type(original).forward(head, *args, **kwargs)
    x = args[0] if args else kwargs["input"]
    for name in original._modules:
        x = getattr(head, name)(x)
    return x


def _owners(trained: TokenRows, routing: Routing) -> Tensor:
    """The slot whose tokens each row uses. At most one of a row's adapters has any."""
    first, *others = (slots.to(trained.rows.device) for slots in routing.slots)
    for slots in others:
        first = torch.where(trained.tokens[slots, 0] >= 0, slots, first)
    return first


def trained_embedding(original: Any, x: Tensor, trained: TokenRows, routing: Routing) -> Tensor:
    if x.numel() == 0:
        return original(x)
    tokens, slots, rows = _by_row(x, routing), _owners(trained, routing), trained.rows
    if original.padding_idx is not None and rows.requires_grad:
        rows = torch.where((trained.tokens[:-1] == original.padding_idx)[..., None], rows.detach(), rows)
    numbers = torch.arange(rows.shape[1], device=rows.device)
    place = torch.where(tokens[..., None] == trained.tokens[slots][:, None], numbers, -1).amax(-1)
    own = rows[slots[:, None], place].to(original.weight.dtype)
    out = torch.where(
        (place >= 0)[..., None], own, F.embedding(tokens, original.weight, original.padding_idx)
    )
    return scaled_like(original, out.view(*x.shape, out.shape[-1]))


def trained_linear(original: Any, x: Tensor, trained: TokenRows, routing: Routing) -> Tensor:
    if x.numel() == 0:
        return original(x)
    hidden, slots = _by_row(x, routing), _owners(trained, routing)
    out = F.linear(hidden, original.weight, original.bias)
    own = hidden @ _own(trained.rows, slots).to(original.weight.dtype).mT
    columns = trained.columns[slots][:, None].expand_as(own)
    if original.bias is not None:
        own = (own + original.bias[columns]).to(out.dtype)
    own = torch.where((trained.tokens[slots] >= 0)[:, None], own, out.gather(2, columns))
    return out.scatter(2, columns, own).view(*x.shape[:-1], out.shape[-1])
