"""The private names of Inductor's CUDA graphs."""

import ctypes
import threading
from collections import defaultdict
from typing import Any

import torch

from . import private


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
