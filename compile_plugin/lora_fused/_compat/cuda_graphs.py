"""Recording CUDA graphs, and the private names of Inductor's own."""

import contextlib
import ctypes
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lora_fused_patterns.driver import without_collections

from . import private


def can_record_on(device: torch.device) -> bool:
    return device.type == "cuda"


def is_marked_unsafe(op: Any) -> bool:
    """Its author says that no CUDA graph may hold it."""
    is_packet = isinstance(op, private("torch._ops:OpOverloadPacket"))
    overloads = [getattr(op, name) for name in op.overloads()] if is_packet else [op]
    return any(torch.Tag.cudagraph_unsafe in getattr(each, "tags", ()) for each in overloads)


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """A pool gives freed memory only to the stream that first had it."""
    return torch.cuda.Stream(device)


def _free_workspaces() -> None:
    """Not by Inductor's own function, whose module belongs to the thread that first imports it."""
    if torch.cuda.is_initialized():
        private("torch._C:_cuda_clearCublasWorkspaces")()


@contextlib.contextmanager
def safe_to_record() -> Iterator[None]:
    # A workspace from outside the pool would be freed under the graph when Inductor next records one.
    _free_workspaces()
    try:
        with without_collections():  # one could free a dropped model's graphs, which breaks a recording
            yield
    finally:
        _free_workspaces()


def record(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    device: torch.device,
    other: torch.cuda.CUDAGraph | None,
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """In the other's pool of memory. Nothing runs until the graph is replayed, which fills these outputs."""
    graph, pool = torch.cuda.CUDAGraph(), None if other is None else other.pool()
    with (
        torch.cuda.device(device),
        safe_to_record(),
        torch.cuda.graph(graph, pool, _recording_stream(device), capture_error_mode="thread_local"),
    ):
        return graph, function(*inputs)


def reset_cuda_graphs() -> None:
    private("torch._inductor.cudagraph_trees:reset_cudagraph_trees")()


_cuda_graph_trees: dict[str, Any] = {}


def _with_a_spare_reference(stashed: Any) -> Any:
    """Older torch takes no reference to what a thread stashes, yet drops one when the thread ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(stashed))
    return stashed


def share_cuda_graphs_with_this_thread() -> None:
    """Before torch 2.13, only the thread that imported the module may record a graph."""
    local = private("torch._inductor.cudagraph_trees:local")
    is_stashed, stash = private("torch._C:_is_key_in_tls"), private("torch._C:_stash_obj_in_tls")
    for name in ("tree_manager_containers", "tree_manager_locks"):
        if not hasattr(local, name):
            fresh: dict[Any, Any] = defaultdict(threading.Lock) if name.endswith("locks") else {}
            setattr(local, name, _cuda_graph_trees.setdefault(name, fresh))
        elif name not in _cuda_graph_trees:  # the import has stashed it
            _cuda_graph_trees[name] = _with_a_spare_reference(getattr(local, name))
        if torch.is_grad_enabled() and not is_stashed(name):  # autograd's threads look there
            stash(name, _with_a_spare_reference(getattr(local, name)))
