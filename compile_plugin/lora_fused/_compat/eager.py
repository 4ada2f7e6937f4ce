"""The private names of torch's tensors, modules and autograd."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from . import private, require

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

hooks_of: Callable[[nn.Module], tuple[dict[int, object], ...]] = operator.attrgetter(*_HOOKS)
children_of: Callable[[nn.Module], dict[str, nn.Module]] = operator.attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_buffers")
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")  # it counts most writes in place


def check(module: nn.Module) -> None:
    require(module, "torch", *_HOOKS, "_modules", "_parameters", "_apply", "_replicate_for_data_parallel")


def hooks_of_all_modules() -> list[dict[int, object]]:
    return [private(f"torch.nn.modules.module:_global{name}") for name in _HOOKS]


def has_hooks(module: nn.Module) -> bool:
    return any(hooks_of(module))


def kinds_of_hooks(module: nn.Module) -> tuple[bool, ...]:
    return tuple(map(bool, hooks_of(module)))


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def is_under_fsdp(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


def owns_memory(tensor: Tensor) -> bool:
    """Strided, and neither a subclass nor one of torch.func's wrappers."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not private("torch._C._functorch:is_functorch_wrapped_tensor")(tensor)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In a few launches, if they are all dense and alike in dtype and device."""
    private("torch:_foreach_copy_")(targets, sources)


def mark_unwritten(tensor: Tensor) -> bool:
    """Flag its storage as copy-on-write, if that can be done. With no other owner, nothing is ever copied.

    Whatever then asks to write there clears the flag, through any tensor. So does `data_ptr`.
    """
    lazy_clone = private("torch:_lazy_clone")
    try:
        lazy_clone(tensor.detach())
    except RuntimeError:  # a mapped file, or shared memory
        return False
    return True


def is_unwritten() -> Callable[[Tensor], bool]:
    return private("torch._C:_is_cow_tensor")


def storage_address() -> Callable[[Tensor], int]:
    """Unlike `data_ptr`, it leaves the flag alone."""
    return private("torch._C:_data_address")


def leaves(tree: object) -> list[Any]:
    return private("torch.utils._pytree:tree_leaves")(tree)


def flatten(tree: object, is_leaf: Callable[[object], bool]) -> tuple[list[Any], object]:
    """Its leaves, and the structure from which `unflatten` makes it again."""
    return private("torch.utils._pytree:tree_flatten")(tree, is_leaf)


def unflatten(leaves: Sequence[object], structure: object) -> object:
    return private("torch.utils._pytree:tree_unflatten")(leaves, structure)


def tensors_in(tree: object, depth: int = 2) -> Iterator[Tensor]:
    """Also in the attributes of objects that pytree does not know, such as plain dataclasses."""
    for leaf in leaves(tree):
        if isinstance(leaf, Tensor):
            yield leaf
        elif depth and not callable(leaf):
            names = [*getattr(leaf, "__dict__", ()), *getattr(leaf, "__slots__", ())]
            yield from tensors_in([getattr(leaf, name, None) for name in names], depth - 1)


def map_leaves(fn: Callable[[Any], object], tree: object) -> Any:
    return private("torch.utils._pytree:tree_map")(fn, tree)


def is_transformed() -> bool:
    """Inside torch.func, forward-mode AD or `jit.trace`, which must see each operation on each weight."""
    private("torch.autograd.forward_ad:_current_level")  # its value changes
    in_transform = private("torch._C._functorch:peek_interpreter_stack")() is not None
    return in_transform or torch.autograd.forward_ad._current_level >= 0 or torch.jit.is_tracing()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """New tensors are then plain ones, whatever the caller is inside of."""
    with (
        private("torch._C:DisableTorchFunction")(),
        private("torch._C:_DisableTorchDispatch")(),
        private("torch._C:_DisableFuncTorch")(),
    ):
        yield


def next_autograd_node() -> int:
    """The number that this thread's next autograd node will get."""
    return private("torch.autograd:_get_sequence_nr")()


def was_made_since(node: Node, first: int) -> bool:
    is_leaf = isinstance(node, private("torch._C:_functions.AccumulateGrad"))
    return not is_leaf and node._sequence_nr() >= first


def after_this_backward(fn: Callable[[], None]) -> None:
    private("torch.autograd:Variable._execution_engine").queue_callback(fn)


def running_autograd_node() -> Node | None:
    return private("torch._C:_current_autograd_node")()
