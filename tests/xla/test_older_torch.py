"""The CPU backend on torch 2.9, the oldest supported, which only torch_xla's environment has."""

import pytest
import torch

from peft_models import MIX, assert_same_logits, llama, twins
from support import compare, run_python
from tests.kernels import test_bgmv, test_embedding, test_merge
from tests.xla.test_backend import SPELLINGS
from xla_support import STRICT


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["lora-siblings", "embedding-tied_head", "merge-chain"])
def test_the_cpu_backend_on_this_older_torch(name, dynamic):
    assert torch.__version__.startswith("2.9")
    lower = "inductor" if name == "lora-siblings" else "aot_eager"
    options = {**STRICT, "lower": lower}
    report = compare(*SPELLINGS[name], grad=lower != "inductor", options=options, dynamic=dynamic)
    assert report.counts[name.split("-")[0]]


@torch.no_grad()
def test_a_kept_state_dict_still_reaches_the_weights_on_this_older_torch():
    models = twins(llama((4, 8, 3), target_modules=["v_proj"]))
    kept = [model.state_dict() for model in models]
    for _ in range(3):
        for tensor in (tensor for state in kept for tensor in state.values()):
            tensor.mul_(1.5)
        assert_same_logits(*models, adapter_names=MIX)


def test_the_ops_compile_whole_on_this_older_torch():
    for family in (test_bgmv, test_embedding, test_merge):
        family.test_the_ops_compile_whole()


AFTER_THREADS_END = """
import os, sys, threading, time
from lora_fused._compat.cuda_graphs import _cuda_graph_trees, share_cuda_graphs_with_this_thread

spare = []  # so that a lost reference shows as a count, not as a crash

def share():
    share_cuda_graphs_with_this_thread()
    spare.extend(_cuda_graph_trees.values())

for _ in range(3):
    thread = threading.Thread(target=share)
    thread.start(), thread.join()
    while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # `join` returns before C++ cleans up
        time.sleep(0.01)
    # Less those of the dict, the argument and the list.
    print(*(sys.getrefcount(_cuda_graph_trees[name]) - 2 - len(spare) // 2 for name in _cuda_graph_trees))
"""


def test_an_ending_thread_does_not_free_the_cuda_graphs_on_this_older_torch():
    result = run_python(AFTER_THREADS_END)
    assert result.stdout.split() == ["0"] * 6, result.stderr[-3000:]
