"""Short names for people: a module's path, a source line, and many layers' paths as one."""

import itertools
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

_WRAPPERS = re.compile(
    r"^(.*\.)?(base_model\.model|__closure__\.\d+\.cell_contents)\."
    r"|^__import_\w+\.(this_thread\.)?"
    r"|(?<![^.])_(orig_mod|lora_fused(\.operands)?)\."
)
_Numbers = tuple[int, ...]


def short_path(path: str) -> str:
    return re.sub(r"^(kwargs\.|model\.)+", "", _WRAPPERS.sub("", path))


def short_line(source_line: str) -> str:
    """From the folder that it would be imported from."""
    folders = (os.path.join(os.path.abspath(folder), "") for folder in ("", *sys.path))
    return min((source_line.removeprefix(folder) for folder in folders), key=len)


def printable(text: str) -> str:
    """A name must not start a line of its own, or speak to a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def fold(paths: Sequence[str]) -> list[tuple[str, list[int]]]:
    """Labels such as "layers.0-31.self_attn: q, k, v", each with the positions of its paths."""
    leaves: dict[tuple[str | None, ...], dict[str, dict[_Numbers, list[int]]]] = defaultdict(dict)
    for position, path in enumerate(paths):
        steps = short_path(path).split(".")
        leaf = "" if _is_number(steps[-1]) or not path else steps.pop()
        parent = tuple(None if _is_number(step) else step for step in steps)
        numbers = tuple(int(step) for step in steps if _is_number(step))
        leaves[parent].setdefault(leaf, {}).setdefault(numbers, []).append(position)
    rows = []
    for parent, own in leaves.items():
        alike: dict[frozenset[_Numbers], list[str]] = defaultdict(list)
        for leaf, numberings in own.items():
            alike[frozenset(numberings)].append(leaf)
        for every, names in alike.items():
            for block in _blocks(sorted(every)):
                members = sorted(i for name in names for numbers in block for i in own[name][numbers])
                rows.append((_label(parent, block, names), members))
    return sorted(rows, key=lambda row: row[1][0])


def _is_number(step: str) -> bool:
    return step.isdecimal() and str(int(step)) == step


def _blocks(numberings: list[_Numbers], axis: int = 0) -> Iterator[list[_Numbers]]:
    """Parts in which every number goes with every other, so that ranges claim no layer too many."""
    if math.prod(len(set(column)) for column in zip(*numberings, strict=True)) == len(numberings):
        yield numberings
        return
    for _, part in itertools.groupby(numberings, key=lambda numbers: numbers[axis]):
        yield from _blocks(list(part), axis + 1)


def _label(parent: Sequence[str | None], block: list[_Numbers], leaves: list[str]) -> str:
    columns = zip(*block, strict=True)
    steps = [_ranges(sorted(set(next(columns)))) if step is None else step for step in parent]
    if len(leaves) == 1 or not steps:
        return ".".join([*steps, *filter(None, [", ".join(leaves)])])
    common = "_proj" if all(leaf.endswith("_proj") for leaf in leaves) else ""
    return f"{'.'.join(steps)}: {', '.join(leaf.removesuffix(common) or 'itself' for leaf in leaves)}"


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
