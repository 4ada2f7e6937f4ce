"""Blocks share code only if they compute the same function."""

import copy

import pytest
import torch
from torch import nn

from lora_fused._pieces import lower_in_pieces
from support import DEVICE, assert_close, randn

pytestmark = pytest.mark.usefixtures("no_grad")


class Block(nn.Module):
    def __init__(self, scale=2, width=4):
        super().__init__()
        self.scale, self.weight = scale, nn.Parameter(torch.randn(width))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, other):
        self.count.add_(1)
        return (x * self.weight + other).sin() * self.scale + self.count


class InPlace(Block):
    def forward(self, x, other):
        return x.mul_(self.weight).add_(other)


class WithGradients(Block):
    def forward(self, x, other):
        with torch.enable_grad():
            return super().forward(x, other).detach()


class Routed(Block):
    """The first one works out indices for all."""

    def forward(self, x, other):
        if "order" not in other:
            other["order"] = other["ids"].flip(0)
        return super().forward(x[:, other["order"]], 1)


class RoutedStack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Routed() for _ in range(3)])

    def forward(self, x):
        shared = {"ids": x[0].argsort()}
        for block in self.blocks:
            x = block(x, shared)
        return x


class Stack(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        x = x.cos()
        alias = x.view_as(x)
        for block in self.blocks:
            x = block(x, alias)
        return x.sum(0)


STACKS = {
    "alike": (lambda: Stack([Block() for _ in range(4)]), 3),
    "two kinds": (lambda: Stack([Block(2 + i % 2) for i in range(6)]), 4),
    "another number": (lambda: Stack([Block(), Block(), Block(-2), Block()]), 4),
    "another shape": (lambda: Stack([Block(), Block(), Block(width=1), Block()]), 4),
    "shared indices": (RoutedStack, 2),
    "none alike": (lambda: Stack([Block(i) for i in range(4)]), 1),
    "a write to an alias": (lambda: Stack([InPlace() for _ in range(4)]), 1),
    "a change of mode": (lambda: Stack([WithGradients() for _ in range(4)]), 1),
}


@pytest.mark.parametrize("name", STACKS)
def test_what_is_lowered(name):
    build, count = STACKS[name]
    plain, lowered = build().to(DEVICE), []

    def lower(graph, inputs):
        lowered.append(graph)
        return graph.forward

    fast = torch.compile(copy.deepcopy(plain), backend=lambda *args: lower_in_pieces(*args, lower))
    for x in (randn(1, 4), randn(1, 4)):
        assert_close(fast(x), plain(x))
    assert len(lowered) == count
