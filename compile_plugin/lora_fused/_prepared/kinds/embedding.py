"""LoRA on an embedding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import eager, peft
from ..store.slots import Use
from ..store.stacks import take_all
from ..store.watch import Snapshot
from ..subclassing import plain_forward
from .kind import Operands, Reason
from .lora import Lora
from .plain_modules import why_not_a_lookup
from .rows import Rows, own, scaled


@dataclass(eq=False, slots=True)
class EmbeddingOperands:
    a: Tensor
    b: Tensor
    scales: Tensor

    def apply(self, layer: peft.Embedding, rows: Rows, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.numel() == 0 or x.device != self.a.device:
            return NotImplemented
        tokens, base = rows.split(layer, x), layer.base_layer(x, *args, **kwargs)
        tokens = tokens.masked_fill(tokens < 0, self.a.shape[2])  # an error, where indexing would wrap
        padding, embed_scale, total = layer.get_base_layer().padding_idx, peft.embed_scale(layer), base
        for slots, weights in rows.columns(x.device):
            low = self.a[slots[:, None], :, tokens] * scaled(self.scales, slots, weights)
            low = torch.where(
                (slots >= 0)[:, None, None], low if embed_scale is None else low * embed_scale, 0
            )
            if padding is not None and low.requires_grad:
                low = torch.where((tokens == padding)[..., None], low.detach(), low)
            total = total + (low.to(self.b.dtype) @ own(self.b, slots).mT).reshape(base.shape)
        return total.to(base.dtype)


class EmbeddingLora(Lora):
    @staticmethod
    def claims(layer: nn.Module) -> bool:
        return plain_forward(layer) is peft.Embedding.forward

    def adapters(self) -> dict[str, tuple[object, ...]]:
        layer = self.layer
        return {
            name: (a, layer.lora_embedding_B.get(name), layer.lora_variant.get(name), layer.scaling.get(name))
            for name, a in layer.lora_embedding_A.items()
        }

    def parts(self, name: str) -> dict[str, Tensor | None]:
        return {"a": self.layer.lora_embedding_A[name], "b": self.layer.lora_embedding_B[name]}

    def check_layer(self, seen: Snapshot) -> Reason | None:
        layer, base = self.layer, self.layer.get_base_layer()
        super().check_layer(seen)
        seen.dicts(vars(base), *map(eager.parameters_of, (layer.lora_embedding_A, layer.lora_embedding_B)))
        if type(base).forward is not nn.Embedding.forward and not hasattr(base, "embed_scale"):
            return Reason(f"a {type(base).__name__} may take something other than tokens", True)
        return why_not_a_lookup(base)

    def operands(self, use: Use) -> Operands | None:
        found = take_all(self.stacks, self.shapes(self.stacked_rank(use)), self.device, use)
        return EmbeddingOperands(found["a"], found["b"], self.stacked_scales(use)) if found else None
