"""Traces and CUDA graphs outlive the threads that made them.

Each test has a process of its own, where no other thread has set torch's graphs or library handles up.
"""

import os
import sys

import pytest

from support import needs_gpu, run_python

SETUP = """
import concurrent.futures, torch
from lora_fused._compat.cuda_graphs import _cuda_graph_trees
from peft_models import MIX, adapted, base_llama, llama, prompt, twins
from support import assert_close

def on_a_thread_that_ends(function, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()

batch = prompt()
"""

FORWARD = """
model = adapted(base_llama(dtype=torch.bfloat16, head_dim=64), (4, 8, 3), task_type="CAUSAL_LM")
fast, plain = twins(model, mode="reduce-overhead", options=None)
run = torch.no_grad()(lambda model: model(**batch, adapter_names=MIX).logits)
for thread in [concurrent.futures.ThreadPoolExecutor(1) for _ in range(3)]:  # these last until the exit
    assert_close(thread.submit(run, fast).result(), run(plain), 5e-2)
"""

GENERATE = """
fast, plain = on_a_thread_that_ends(lambda: twins(llama((4, 8, 3)), options=None))
run = lambda model: model.generate(batch["input_ids"], max_new_tokens=5, adapter_names=MIX)
for _ in range(5):
    assert torch.equal(on_a_thread_that_ends(run, fast), run(plain))
assert fast._lora_fused.runner._recordings.any()
"""

BACKWARD = """
fast, plain = twins(llama(), mode="reduce-overhead", options=None)

def gradients(model):
    model.zero_grad()
    model(**batch, labels=batch["input_ids"]).loss.backward()
    return [each.grad.clone() for each in model.parameters() if each.requires_grad]

on_a_thread_that_ends(torch.no_grad()(lambda: fast(**batch)))
for _ in range(4):
    assert_close(on_a_thread_that_ends(gradients, fast), gradients(plain), 1e-3)
"""

GRAPHS_RAN = """
assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
assert _cuda_graph_trees["tree_manager_containers"][0].tree_manager.roots
"""

TRACES = """
fast, plain = twins(llama((4, 8, 3)))
run = torch.no_grad()(lambda model, rows: model(batch["input_ids"][:rows], adapter_names=MIX[:rows]).logits)
assert_close(on_a_thread_that_ends(run, fast, 5), run(plain, 5))
assert_close(run(fast, 1), run(plain, 1))
"""


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param(FORWARD + GRAPHS_RAN, id="forward", marks=needs_gpu),
        pytest.param(GENERATE, id="generate", marks=needs_gpu),
        pytest.param(BACKWARD + GRAPHS_RAN, id="backward", marks=needs_gpu),
        pytest.param(TRACES, id="traces", marks=pytest.mark.slow),
    ],
)
def test_each_call_may_come_from_a_new_thread(calls):
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONFAULTHANDLER": "1"}
    result = run_python(SETUP + calls, **environment)
    assert result.returncode == 0, result.stderr[-3000:]
