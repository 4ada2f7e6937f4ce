"""Each case needs a process of its own."""

import os

from support import run_python

SOFTMAX_MERGE = """
import sys, torch, lora_fused
def merge(v, s):
    return (v * s.softmax(1)[..., None]).sum(1)
v, s = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 4)
"""


def test_nothing_is_imported_before_an_xla_tensor_appears():
    done = run_python(
        SOFTMAX_MERGE
        + """
assert lora_fused.explain(merge, v, s).counts["merge"]
print({"jax", "torch_xla", "torchax"} & sys.modules.keys())
"""
    )
    assert done.stdout == "set()\n", done.stderr


def test_a_mismatched_jax_names_the_cure(tmp_path):
    (tmp_path / "jax-0.4.0.dist-info").mkdir()
    (tmp_path / "jax-0.4.0.dist-info/METADATA").write_text("Name: jax\nVersion: 0.4.0\n")
    done = run_python(
        SOFTMAX_MERGE
        + """
import torch_xla
for call in (lora_fused.ops.merge_states, torch.compile(merge, backend="lora_fused")):
    try:
        call(v.to("xla"), s.to("xla"))
    except Exception as error:
        print(error)
""",
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    )
    message = 'torch_xla needs jax 0.7.1, not 0.4.0. In a clone of lora-fused, run `pip install ".[xla]"`'
    assert done.stdout.count(message) == 2, done.stdout + done.stderr
