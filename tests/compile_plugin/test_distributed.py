"""DDP, FSDP2 and tensor parallelism on two gloo ranks, against one process. This is also their script."""

import copy
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import lora_fused
from peft_models import llama, prompt
from support import QUICK, assert_close, randn


def step(model, tokens):
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    grads = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


def check_data_parallel(wrap):
    """Each rank takes half of the batch."""
    plain, tokens = llama(target_modules=["q_proj", "v_proj", "down_proj"]).train(), prompt(4)["input_ids"]
    model = wrap(copy.deepcopy(plain))
    with lora_fused.capture() as report:
        assert_close(step(model, tokens.chunk(2)[dist.get_rank()]), step(plain, tokens))
    return report


def ddp():
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1

    def with_tiny_buckets(model):
        return DistributedDataParallel(model, bucket_cap_mb=1e-4)

    report = check_data_parallel(lambda model: with_tiny_buckets(lora_fused.compile(model, options=QUICK)))
    assert report.counts["lora"] == 3 and not report.declined, report
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = check_data_parallel(
            lambda m: torch.compile(
                with_tiny_buckets(m), backend="lora_fused", options=QUICK | {"verify": True}
            )
        )
    cut = sum("between A and B" in each.reason for each in report.declined)
    assert len(report.checks) == len(report.rewrites), report
    assert cut and cut + report.counts["lora"] == 3, report
    assert sum("between A and B" in str(each.message) for each in caught) == 1


def fsdp():
    def sharded(model):
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model.get_base_model().model.layers[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for wrap in (
        lambda model: torch.compile(sharded(model), backend="lora_fused", options=QUICK),
        lambda model: lora_fused.compile(sharded(model), options=QUICK),
        lambda model: sharded(lora_fused.compile(model, options=QUICK)),
    ):
        torch.compiler.reset()
        report = check_data_parallel(wrap)
        assert report.counts["lora"] == 3, report


def dora_under_fsdp():
    plain, tokens = llama(target_modules=["v_proj"], use_dora=True).train(), prompt(4)["input_ids"]
    model = fully_shard(lora_fused.prepare(copy.deepcopy(plain)), mesh=init_device_mesh("cpu", (2,)))
    for each in (model, plain):
        optimiser = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], lr=0.5)
        for _ in range(2):
            step(each, tokens)
            optimiser.step()
            optimiser.zero_grad()
    assert_close(step(model, tokens), step(plain, tokens))


def tensor_parallel():
    def mlp(x, up, up_a, up_b, down, down_a, down_b, bias):
        hidden = (F.linear(x, up) + F.linear(F.linear(x, up_a), up_b) * 0.5).tanh()
        return F.linear(hidden, down, bias) + F.linear(F.linear(hidden, down_a), down_b) * 2

    mesh, whole = init_device_mesh("cpu", (2,)), Replicate()
    shapes = [(2, 5, 16), (24, 16), (3, 16), (24, 3), (16, 24), (3, 24), (16, 3), (16,)]
    placements = [whole, Shard(0), whole, Shard(0), Shard(1), Shard(1), whole, whole]
    plain = [(randn(*shape) / 3).requires_grad_() for shape in shapes]
    spread = [
        distribute_tensor(t.detach(), mesh, [own]).requires_grad_()
        for t, own in zip(plain, placements, strict=True)
    ]
    with lora_fused.capture() as report:
        got, want = (
            torch.compile(mlp, backend="lora_fused", options=QUICK | {"verify": True}, fullgraph=True)(
                *spread
            ).full_tensor(),
            mlp(*plain),
        )
    for out in (got, want):
        out.sin().sum().backward()
    assert_close((got, [t.grad.full_tensor() for t in spread]), (want, [t.grad for t in plain]))
    assert [(r.implementation, "with the base" in r.detail) for r in report.rewrites] == [
        ("on each rank's shards", True)
    ] * 2, report
    assert [check.gradient_error < 1e-5 for check in report.checks] == [True] * 2


CHECKS = (ddp, fsdp, dora_under_fsdp, tensor_parallel)


@pytest.fixture(scope="module")
def ranks():
    """One launch serves all checks, since starting the ranks takes longer than any of them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = {
        **os.environ,
        "PYTHONPATH": search_path,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return subprocess.run(
        [sys.executable, *launcher, __file__], env=environment, capture_output=True, text=True, timeout=600
    )


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_ranks(ranks):
    for check in CHECKS:
        assert ranks.stdout.count(f"[{check.__name__}] passed") == 2, ranks.stderr[-6000:]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for check in CHECKS:
        if check.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            check()
            print(f"[{check.__name__}] passed", flush=True)
    dist.destroy_process_group()
