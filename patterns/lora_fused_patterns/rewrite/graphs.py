"""Questions about whole graphs that the driver, the lowering and the reports share."""

from typing import Any

from torch import fx

from ..torch_internals import registered_name

# In the `meta` of a `project` node. Its own fake value cannot tell, since that never requires grad.
IMPLEMENTATION = "lora_fused_implementation"


def parts_of(module: fx.GraphModule) -> dict[str, fx.GraphModule]:
    """The graph itself, under an empty name, and the subgraphs of its higher-order ops."""
    return {name: part for name, part in module.named_modules() if isinstance(part, fx.GraphModule)}


def is_our_op(target: Any) -> bool:
    return (registered_name(target) or "").startswith("lora_fused.")
