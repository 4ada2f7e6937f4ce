"""Whether a module that an adapter replaces is plain enough for us to compute from its weights alone."""

import torch
from torch import Tensor, nn

from ..._compat import eager
from ..store.watch import Snapshot
from .kind import Reason, is_whole, why_called


def scaled_like(embedding: nn.Module, rows: Tensor) -> Tensor:
    """Gemma's and BART's embeddings multiply what they look up."""
    scale = getattr(embedding, "embed_scale", None)
    if scale is None:
        return rows
    return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)


def why_not_a_lookup(embedding: nn.Module) -> Reason | None:
    options = [
        name for name in ("max_norm", "sparse", "scale_grad_by_freq") if getattr(embedding, name, None)
    ]
    return Reason(f"its embedding has {options[0]} set", True) if options else None


def _only_scales(embedding: nn.Embedding) -> bool:
    """PEFT takes `embed_scale` to mean this. A few rows show whether that is so."""
    tokens = torch.linspace(0, len(embedding.weight) - 1, 4, device=embedding.weight.device).long()[None]
    try:
        return torch.equal(embedding.forward(tokens), scaled_like(embedding, embedding.weight[tokens]))
    except (TypeError, RuntimeError):
        return False


def _why_not_a_layer(module: nn.Module) -> Reason | None:
    kind, names = type(module).__name__, [name for name, _ in module.named_parameters()]
    if not isinstance(module, nn.Linear | nn.Embedding) or names not in (["weight"], ["weight", "bias"]):
        return Reason(f"a {kind} is neither a plain linear layer nor a plain embedding", True)
    if not all(map(is_whole, module.parameters())):
        return Reason("its weights are quantised, sharded or offloaded", True)
    is_plain = type(module).forward in (nn.Linear.forward, nn.Embedding.forward)
    if isinstance(module, nn.Embedding):
        if reason := why_not_a_lookup(module):
            return reason
        is_plain = _only_scales(module) if hasattr(module, "embed_scale") else is_plain
    return None if is_plain else Reason(f"a {kind} has a forward of its own", True)


def _why_not_a_head(head: nn.Module) -> Reason | None:
    """Its weights must all be in linear layers that its forward does nothing with but call."""
    kind, linears = type(head).__name__, [part for part in head.children() if isinstance(part, nn.Linear)]
    weights = sum(len(list(part.parameters())) for part in linears)
    if (
        not linears
        or weights != len(list(head.named_parameters(remove_duplicate=False)))
        or list(head.buffers())
    ):
        return Reason(f"a {kind} is not made of plain linear layers or of one embedding", True)
    code = getattr(type(head).forward, "__code__", None)
    bypasses = {
        "weight",
        "bias",
        "super",
        *(name for name in dir(type(head)) if not hasattr(nn.Module, name)),
    }
    if type(head) is not nn.Sequential and (
        code is None or code.co_freevars or bypasses & set(code.co_names)
    ):
        return Reason(f"the forward of a {kind} may use its weights without calling its layers", True)
    return next(filter(None, map(_why_not_a_layer, linears)), None)


def why_not_plain(module: nn.Module, seen: Snapshot) -> Reason | None:
    seen.modules(*module.modules())
    seen.dicts(eager.children_of(module))
    seen.addresses(*module.parameters())
    seen.sizes(*module.parameters())
    if cause := why_called(*module.modules()):
        return Reason(f"a module that it stands for {cause}", True)
    return (_why_not_a_layer if isinstance(module, nn.Linear | nn.Embedding) else _why_not_a_head)(module)
