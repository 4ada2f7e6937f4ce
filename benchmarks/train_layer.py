"""One Llama-3-8B layer's projections and MLP, forward and backward, beside Axolotl's LoRA functions."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_fused._cli.stand_ins import add_random_adapters, sharing_weights
from lora_fused._cli.timing import relative_error

from . import peers
from .results import BASE, INDUCTOR, OURS, Inductors
from .timing import Step, captured, device_ms, leave_the_default_stream, wall_ms
from .workers import Job, Variant, on_its_own

HIDDEN, KEYS, MLP = 4096, 1024, 14336
BATCH = (2, 2048)
RANKS = (16, 64)
Forward = Callable[..., Sequence[Tensor]]


class Layer(nn.Module):
    """Attention, norms and residuals are left out, so its three parts have an input each."""

    def __init__(self) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False, dtype=torch.bfloat16)
        self.q_proj, self.o_proj = linear(HIDDEN, HIDDEN), linear(HIDDEN, HIDDEN)
        self.k_proj, self.v_proj = linear(HIDDEN, KEYS), linear(HIDDEN, KEYS)
        self.gate_proj, self.up_proj = linear(HIDDEN, MLP), linear(HIDDEN, MLP)
        self.down_proj = linear(MLP, HIDDEN)

    def forward(self, before: Tensor, attended: Tensor, after: Tensor) -> list[Tensor]:
        outs = [self.q_proj(before), self.k_proj(before), self.v_proj(before), self.o_proj(attended)]
        return [*outs, self.down_proj(F.silu(self.gate_proj(after)) * self.up_proj(after))]


def _under_axolotl(layer: Layer) -> Forward:
    axolotl = peers.load_axolotl()
    return lambda before, attended, after: [
        *axolotl.apply_lora_qkv(layer, before),
        axolotl.apply_lora_o(layer, attended),
        axolotl.apply_lora_mlp_swiglu(layer, after),
    ]


def _sample(step: Step, replay: Step) -> dict[str, float]:
    torch.cuda.reset_peak_memory_stats()
    held, ms = torch.cuda.memory_allocated(), wall_ms(step, 5, "cuda")
    peak = torch.cuda.max_memory_allocated() - held
    return {"ms": ms, "device_ms": device_ms(replay, 5), "peak_gib": peak / 2**30}


def _prepare(rank: int, inductors: Inductors, device: str = "cuda") -> list[Variant]:
    leave_the_default_stream()
    torch.manual_seed(0)
    with torch.device(device):
        base = Layer().requires_grad_(False)
        adapted = sharing_weights(base)
        add_random_adapters(adapted, {"task": rank}, lora_alpha=2 * rank, target_modules=".*_proj").train()
        inputs = [torch.randn(*BATCH, HIDDEN).bfloat16().requires_grad_() for _ in range(3)]
        upstream = [torch.randn(*BATCH, n).bfloat16() for n in (HIDDEN, KEYS, KEYS, HIDDEN, HIDDEN)]
    leaves = [*inputs, *(p for p in adapted.parameters() if p.requires_grad)]

    @torch.enable_grad()
    def step(forward: Forward) -> list[Tensor]:
        """The outputs and the gradients."""
        with torch.autocast(device, torch.bfloat16):
            outs = forward(*inputs)
        torch.autograd.backward(outs, upstream)
        found = [*(out.detach() for out in outs), *(leaf.grad for leaf in leaves if leaf.grad is not None)]
        for leaf in leaves:
            leaf.grad = None
        return found

    workload, pool = f"layer, train, {BATCH[0]} x {BATCH[1]}, rank {rank}", torch.cuda.graph_pool_handle()
    forms: dict[str, Callable[[], Forward]] = {
        BASE: lambda: torch.compile(base),
        OURS: lambda: torch.compile(adapted, backend=OURS),
    }
    if inductors.plain:
        forms[INDUCTOR] = lambda: torch.compile(adapted)
    if peers.is_available("axolotl"):
        forms["Axolotl"] = lambda: _under_axolotl(adapted)

    def variant(name: str, own: Callable[[], list[Tensor]]) -> Variant:
        want, got = step(base if name == BASE else adapted), []
        own()
        plain = own()
        replay = captured(lambda: got.extend(own()), pool)
        replay()
        pairs = zip([*plain, *got], want * 2, strict=True)
        error = float(torch.tensor([relative_error(*pair) for pair in pairs]).max())
        if not error < 2e-2:
            raise AssertionError(f"{workload}: {name} is wrong, by {error}")
        return Variant(
            workload, name, functools.partial(_sample, own, replay), {"error": error}, profiled=own
        )

    variants = []
    for name, form in forms.items():
        with on_its_own(f"{workload}: {name}"):
            variants.append(variant(name, functools.partial(step, form())))
    return variants


def jobs(inductors: Inductors) -> list[Job]:
    return [functools.partial(_prepare, rank, inductors) for rank in RANKS]
