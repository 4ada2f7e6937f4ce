"""Which adapted layers we can route ourselves, and why the others keep PEFT's own forward."""

from typing import Any

import torch
from torch import Tensor, nn

from lora_fused_kernels.embedding.lookup import MAX_TABLES

from .._compat import peft
from .._compat.eager import has_forward_hooks, owns_memory
from .forwards import scaled_like
from .subclassing import has_own_forward


def why_unrouted(layer: Any) -> str | None:
    if has_own_forward(layer):
        return "its forward has been replaced"
    if peft.has_saved_copies(layer):
        return _why_not_copies(layer.original_module, list(layer.modules_to_save.values()))
    if peft.has_trained_tokens(layer):
        return _why_not_tokens(layer)
    if peft.is_plain_embedding(layer):
        base = layer.get_base_layer()
        if type(base).forward is not nn.Embedding.forward and not hasattr(base, "embed_scale"):
            return f"a {type(base).__name__} may take something other than tokens"
        return _why_not_lookup(base) or _why_not_lora(layer)
    if peft.is_plain_linear(layer):
        return _why_not_linears(layer) or _why_not_lora(layer)
    return f"a {type(layer).__name__} layer has no bank"


def why_too_many(layer: Any, count: int) -> str | None:
    if peft.has_saved_copies(layer) and count >= MAX_TABLES:
        return f"saved modules are routed among at most {MAX_TABLES - 1} reserved adapters"
    return None


def _is_whole(weight: Tensor) -> bool:
    return (
        owns_memory(weight)
        and weight.dim() <= 2
        and weight.numel() > 0
        and weight.device.type in ("cpu", "cuda", "xla")
    )


def _why_not_linears(layer: Any) -> str | None:
    for name, dropout in layer.lora_dropout.items():
        parts = layer.lora_A[name], layer.lora_B[name]
        if type(dropout) not in (nn.Dropout, nn.Identity) or any(type(p) is not nn.Linear for p in parts):
            return f"adapter {name!r} is built of custom modules"
        if any(map(has_forward_hooks, (*parts, dropout))):
            return f"adapter {name!r} has hooks"
    return None


def _why_not_lora(layer: Any) -> str | None:
    for name in peft.lora_names(layer):
        a, b, _, magnitudes = peft.lora_parts(layer, name)
        if name in layer.lora_variant and magnitudes is None:
            return f"adapter {name!r} is a {type(layer.lora_variant[name]).__name__}, not plain LoRA"
        is_beside = magnitudes is None or (_is_whole(magnitudes) and magnitudes.device == a.device)
        if not is_beside or not all(_is_whole(part) and part.dim() == 2 for part in (a, b)):
            return f"the weights of adapter {name!r} are sharded, offloaded or not plain parameters"
        if getattr(layer.scaling[name], "requires_grad", False):
            return f"the scale of adapter {name!r} is trained"
    return None


def _why_not_lookup(embedding: Any) -> str | None:
    options = [
        name for name in ("max_norm", "sparse", "scale_grad_by_freq") if getattr(embedding, name, None)
    ]
    return f"its embedding has {options[0]} set" if options else None


def _why_not_plain(module: Any) -> str | None:
    """We compute with its weights, and never call it."""
    names = [name for name, _ in module.named_parameters()]
    if has_forward_hooks(module) or has_own_forward(module):
        return "the module that it replaces has hooks"
    if not isinstance(module, nn.Linear | nn.Embedding) or names not in (["weight"], ["weight", "bias"]):
        return f"a {type(module).__name__} is neither a plain linear layer nor a plain embedding"
    if not all(_is_whole(parameter) and parameter.is_floating_point() for parameter in module.parameters()):
        return "its weights are quantised, sharded or offloaded"
    if isinstance(module, nn.Linear):
        is_plain = type(module).forward is nn.Linear.forward
    elif reason := _why_not_lookup(module):
        return reason
    else:
        is_plain = (
            _only_scales(module)
            if hasattr(module, "embed_scale")
            else type(module).forward is nn.Embedding.forward
        )
    return None if is_plain else f"a {type(module).__name__} has a forward of its own"


def _only_scales(embedding: Any) -> bool:
    """PEFT takes `embed_scale` to mean this. A few rows show whether that is so."""
    tokens = torch.linspace(0, len(embedding.weight) - 1, 4, device=embedding.weight.device).long()[None]
    try:
        return torch.equal(embedding.forward(tokens), scaled_like(embedding, embedding.weight[tokens]))
    except (TypeError, RuntimeError):
        return False


def _traits(module: Any) -> Any:
    tensors = [(p.shape, p.stride(), p.dtype, p.device) for p in module.parameters()]
    scale = torch.as_tensor(getattr(module, "embed_scale", 1)).tolist()
    return type(module), tensors, getattr(module, "padding_idx", None), scale


def _why_not_head(head: nn.Module) -> str | None:
    """Its weights must all be in linear layers that its forward does nothing with but call."""
    linears = [part for part in head.children() if isinstance(part, nn.Linear)]
    every = list(head.named_parameters(remove_duplicate=False))
    if (
        not linears
        or len(every) != sum(len(list(part.parameters())) for part in linears)
        or list(head.buffers())
    ):
        return f"a {type(head).__name__} is not made of plain linear layers or of one embedding"
    if has_forward_hooks(head) or has_own_forward(head):
        return "the module that it replaces has hooks"
    code = getattr(type(head).forward, "__code__", None)
    bypasses = {"weight", "bias", "super"} | {
        name for name in dir(type(head)) if not hasattr(nn.Module, name)
    }
    if type(head) is not nn.Sequential and (
        code is None or code.co_freevars or bypasses & set(code.co_names)
    ):
        return f"the forward of a {type(head).__name__} may use its weights without calling its layers"
    return next(filter(None, map(_why_not_plain, linears)), None)


def _why_not_copies(original: nn.Module, copies: list[nn.Module]) -> str | None:
    why_not = _why_not_plain if isinstance(original, nn.Linear | nn.Embedding) else _why_not_head
    if reason := next(filter(None, map(why_not, (original, *copies))), None):
        return reason
    if any(_traits(copy) != _traits(original) for copy in copies):
        return "a saved copy differs from the original in its kind, shape, dtype or device"
    return None


def _why_not_tokens(wrapper: Any) -> str | None:
    original = wrapper.original_module
    if reason := _why_not_plain(original):
        return reason
    if has_forward_hooks(wrapper.token_adapter):
        return "its token adapter has hooks"
    if getattr(original, "bias", None) is not None and not peft.tokens_keep_the_bias(wrapper):
        return "this release of PEFT drops the bias of a head with trainable tokens"
    for name, rows in peft.token_rows(wrapper).items():
        tokens = peft.tokens_of(wrapper, name)
        if len(set(tokens)) != len(tokens) or not all(0 <= token < len(original.weight) for token in tokens):
            return f"the trainable tokens of adapter {name!r} repeat or are out of range"
        if not _is_whole(rows) or rows.device != original.weight.device:
            return f"the trainable tokens of adapter {name!r} are sharded or offloaded"
    return None
