"""The private names of torch's tensors, modules and autograd."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree


def owns_memory(tensor: torch.Tensor) -> bool:
    """As `is_plain_tensor`, for a real one."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def stamp_of(tensor: torch.Tensor) -> int:
    """Its address. An XLA tensor has none, but a number that is new after every write."""
    if tensor.is_xla:  # type: ignore[attr-defined]
        return sys.modules["torch_xla"]._XLAC._xla_get_tensor_id(tensor)
    return tensor.data_ptr()


def is_sole_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor looks at its memory. The storage's Python object is the other holder."""
    storage = tensor.untyped_storage()  # torch 2.9 counts it only while something refers to it
    return torch._C._storage_Use_Count(storage._cdata) <= 2


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map(fn, tree)


def next_autograd_node() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def was_made_since(node: Any, first: int) -> bool:
    return node._sequence_nr() >= first and not isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def running_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each counts the tensor's writes in place."""
    return list(map(operator.attrgetter("_version"), tensors))


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
