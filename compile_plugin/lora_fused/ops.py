"""The kernels, callable without `torch.compile`."""

from lora_fused_kernels.embedding.public import bgmv_embed, embedding, embedding_backward
from lora_fused_kernels.lora.bgmv import bgmv, bgmv_expand, bgmv_expand_slice, bgmv_shrink
from lora_fused_kernels.merge.public import (
    merge_state,
    merge_state_in_place,
    merge_states,
    variable_length_merge_states,
)

__all__ = [
    "bgmv",
    "bgmv_embed",
    "bgmv_expand",
    "bgmv_expand_slice",
    "bgmv_shrink",
    "embedding",
    "embedding_backward",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "variable_length_merge_states",
]
