"""A function under construction, and what can be done to it afterwards."""

import math
import re
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from support import DEVICE

NEAR_MISSES = [
    "({}).tanh()", "({}).clamp(max=0.7)", "({}) + 0.05", "-({})", "({}) * 1.5", "({}).detach()",
    "({}).flip(0)", "({}).flip(-1)", "({}).abs()", "({}).bfloat16().type_as({})", "({}).clone()",
]  # fmt: skip
WRITES = ["{}.mul_(0.5)", "{}[..., :1] += 1", "{}.detach().neg_()", "{}[0].zero_()"]


@dataclass
class Input:
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str
    low: int = 0
    high: int = 0
    is_unique: bool = False
    scale: float = 1.0

    def make(self, generator):
        if self.is_unique:
            values = torch.randperm(self.high, generator=generator)[: self.shape[0]]
        elif self.dtype.is_floating_point:
            values = torch.randn(self.shape, generator=generator) * self.scale
        else:
            values = torch.randint(self.low, self.high, self.shape, generator=generator)
        values = values.to(DEVICE, self.dtype)
        if self.layout == "reversed":
            axes = list(reversed(range(values.dim())))
            return values.permute(axes).contiguous().permute(axes)
        return torch.stack([values, values], -1)[..., 1] if self.layout == "strided" else values


@dataclass
class Program:
    draw: object = field(repr=False)
    dtype: torch.dtype
    inputs: dict[str, Input] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    places: int = 1  # that must be rewritten
    same: dict[str, str] = field(default_factory=dict)  # inputs that are given another's tensor

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def given(self, name, *shape, dtype=None, **values):
        name += str(len(self.inputs))
        self.inputs[name] = Input(
            shape, dtype or self.dtype, self.pick("plain", "reversed", "strided"), **values
        )
        return name

    def let(self, *spellings):
        """A new variable, in one of these spellings."""
        self.lines.append(f"t{len(self.lines)} = {self.pick(*spellings)}")
        return f"t{len(self.lines) - 1}"

    def do(self, *spellings):
        self.lines.append(self.pick(*spellings))

    def disturb(self):
        """Whatever the program computes after this, the result must be eager's."""
        self.places = 0
        at = self.draw(st.integers(0, len(self.lines) - 1))
        known = [*self.inputs, *re.findall(r"^(t\d+) = ", "\n".join(self.lines[:at]), re.MULTILINE)]
        name = self.pick(*known[::-1])
        target, _, value = self.lines[at].partition(" = ")
        kind = self.pick("near miss", "escape", "read", "write", "alias", "no_grad", "same input")
        if kind == "near miss" and re.fullmatch(r"t\d+", target):
            self.lines[at] = f"{target} = {self.pick(*NEAR_MISSES).format(value, value)}"
        elif kind == "escape":
            self.results.append(name)
        elif kind == "read":
            self.results.append(f"seen{len(self.lines)}")
            self.lines.insert(at, f"{self.results[-1]} = {name} * 2")
        elif kind in ("write", "alias"):
            is_index = name in self.inputs and not self.inputs[name].dtype.is_floating_point
            write = "{0}.copy_({0}.flip(0))" if is_index else self.pick(*WRITES)
            if kind == "alias":
                alias = f"alias{len(self.lines)}"
                self.lines.insert(at, f"{alias} = {self.pick('{}[:]', '{}.transpose(0, -1)').format(name)}")
                name, at = alias, self.draw(st.integers(at + 1, len(self.lines)))
            self.lines.insert(at, write.format(name))
        elif kind == "no_grad" and not self.lines[at].startswith("with"):
            self.lines[at] = f"with torch.no_grad(): {self.lines[at]}"
        elif twins := [n for n, own in self.inputs.items() if n != name and own == self.inputs.get(name)]:
            self.same[name] = twins[0]

    @property
    def source(self):
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        scope = {"torch": torch, "F": F, "math": math, "DEVICE": DEVICE, "__name__": __name__}
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, seed):
        generator = torch.Generator().manual_seed(seed)
        made = {name: own.make(generator) for name, own in self.inputs.items()}
        return [made[self.same.get(name, name)] for name in made]

    def __repr__(self):
        return "\n".join(["", self.source, *map(str, self.inputs.items()), f"same: {self.same}"])
