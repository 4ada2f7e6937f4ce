"""Repeating a step without Dynamo, whose guards and fetching of inputs outlast a small model's GPU work.

Two steps in a row must each have been the same one graph, with the same inputs but for their own arguments.
The step then leaves all that it reads as it found it, and only a user's code could change that.
"""

import contextvars
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from ..._compat import eager
from ..._compat.dynamo import Compiled
from ..._context import set_to
from .recordings import Recordings

Run = Callable[[Sequence[Any]], Sequence[Tensor]]

_VALUES = (type(None), bool, int, float, str)
_running: contextvars.ContextVar["Steps | None"] = contextvars.ContextVar("running", default=None)


@dataclass(eq=False)
class WholeStep:
    """A lowered graph that is all of a step's work."""

    lowered: Compiled
    device: torch.device | None  # None if it cannot be recorded
    written: Collection[int]  # the positions of the inputs that it changes

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        steps = _running.get()
        return self.lowered(*inputs) if steps is None else steps.run_graph(self, inputs)


class _GraphRun(NamedTuple):
    step: WholeStep
    run: Run
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]


def _flattened(tree: object) -> tuple[list[Any], object]:
    return eager.flatten(tree, is_leaf=lambda each: isinstance(each, Cache))


def _positions(values: Sequence[object]) -> dict[int, int]:
    return {id(each): position for position, each in enumerate(values)}


def _layout(arguments: Sequence[object], structure: object) -> list[object]:
    """All that a guard could ask of them, while the objects among them stay as they are."""
    same = _positions(arguments)

    def of(each: object) -> object:
        if isinstance(each, Tensor):
            return type(each), each.shape, each.stride(), each.dtype, each.device, same[id(each)]
        return (type(each), each) if isinstance(each, _VALUES) else id(each)

    return [structure, *map(of, arguments)]


class _Replay:
    """How one step's arguments became its graph's inputs, and that graph's outputs its result."""

    def __init__(self, arguments: list[Any], layout: list[object], seen: _GraphRun, result: object) -> None:
        self.layout, self._step, self._run = layout, seen.step, seen.run
        self._arguments = arguments  # so that no other object takes an id that is in the layout
        given = _positions(arguments)
        self._from_arguments = {
            position: given[id(each)]
            for position, each in enumerate(seen.inputs)
            if isinstance(each, Tensor) and id(each) in given
        }
        self._inputs = [None if i in self._from_arguments else each for i, each in enumerate(seen.inputs)]
        leaves, self._structure = _flattened(result)
        known = _positions([None, *arguments, *seen.outputs])
        self._sources = [known[id(leaf)] for leaf in leaves if id(leaf) in known]
        # A recording would go on writing to the first step's own argument.
        keeps_arguments = self._from_arguments.keys().isdisjoint(seen.step.written)
        self.is_possible = keeps_arguments and len(self._sources) == len(leaves)

    def is_like(self, other: "_Replay") -> bool:
        own, others = ((each._step, each.layout, each._from_arguments) for each in (self, other))
        return own == others and all(map(_is_same, self._inputs, other._inputs))

    def __call__(self, arguments: list[Any]) -> object:
        inputs = self._inputs.copy()
        for position, source in self._from_arguments.items():
            inputs[position] = arguments[source]
        values = [None, *arguments, *self._run(inputs)]
        return eager.unflatten([values[source] for source in self._sources], self._structure)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) is int and one == other)


class Steps:
    """Those of one `generate`."""

    def __init__(self, is_settled: bool = False) -> None:
        self._is_settled = is_settled
        self._last: _Replay | None = None
        self._is_steady = False
        self._seen: list[_GraphRun] = []
        self._recordings: Recordings | None = None
        self._own: Collection[int] = ()  # the ids of the step's arguments

    def run(self, guarded: Callable[[], object], given: object, recordings: Recordings | None) -> object:
        """`guarded` runs the step through Dynamo. `given` holds what is new in each step or each call."""
        arguments, structure = _flattened(given)
        layout, last = _layout(arguments, structure), self._last
        if self._is_steady and last is not None and last.layout == layout:
            return last(arguments)
        self._last, self._is_steady, self._seen = None, False, []
        self._recordings, self._own = recordings, _positions(arguments)
        with set_to(_running, self):
            result = guarded()
        if self._is_settled and len(self._seen) == 1:
            self._last = _Replay(arguments, layout, self._seen.pop(), result)
            self._is_steady = self._last.is_possible and last is not None and self._last.is_like(last)
        return result

    def run_graph(self, step: WholeStep, inputs: Sequence[Any]) -> Sequence[Tensor]:
        run: Run = functools.partial(_run_directly, step.lowered)
        if self._recordings is not None and step.device is not None:
            own = [i for i, each in enumerate(inputs) if isinstance(each, Tensor) and id(each) in self._own]
            copied = [position for position in own if position not in step.written]
            recording = self._recordings.find(step.lowered, inputs, copied, step.device)
            run = functools.partial(recording.run, others=self._recordings)
        self._seen.append(_GraphRun(step, run, inputs, outputs := run(inputs)))
        return outputs


def _run_directly(lowered: Compiled, inputs: Sequence[Any]) -> Sequence[Tensor]:
    outputs: Sequence[Tensor] = lowered(*inputs)
    return outputs
