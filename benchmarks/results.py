"""The table, the JSON file and the chart."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

OURS = "lora_fused"
BASE = "base"
COPY = "copy"
NO_TOKENS = "lora_fused, without the tokens"
FLOORS = (BASE, COPY, NO_TOKENS)  # a workload has one
EAGER, INDUCTOR, TUNED_INDUCTOR = "eager", "Inductor", "Inductor, tuned"
COMPILE_TIMES = ("cold_compile_s", "warm_compile_s")


class Inductors(NamedTuple):
    """Which of Inductor's variants are timed. The base is compiled by Inductor either way."""

    plain: bool = True
    tuned: bool = True

    def __str__(self) -> str:
        return "with tuned Inductor" if self.tuned else "with Inductor" if self.plain else "without Inductor"

    def untuned(self) -> "Inductors":
        return self._replace(tuned=False)


@dataclass
class Measurement:
    workload: str
    variant: str
    figures: dict[str, float]  # "ms" always; the others where they apply
    kernels: dict[str, tuple[int, float]] = field(default_factory=dict)  # of one sample, if profiled


def by_workload(measurements: list[Measurement]) -> dict[str, dict[str, dict[str, float]]]:
    grouped: dict[str, dict[str, dict[str, float]]] = {}
    for each in measurements:
        grouped.setdefault(each.workload, {})[each.variant] = each.figures
    return grouped


def table(measurements: list[Measurement]) -> Table:
    out = Table(
        "workload",
        "variant",
        "ms",
        "x floor",
        "x ours",
        "GPU ms",
        "GPU x ours",
        "host ms",
        "error",
        "cold compile, s",
        "warm",
        "peak GiB",
    )
    for workload, variants in by_workload(measurements).items():
        floor = next((name for name in variants if name in FLOORS), EAGER)
        for row, (name, figures) in enumerate(sorted(variants.items(), key=lambda item: item[0] != floor)):
            ratios = [
                f"{figures['ms'] / variants[v]['ms']:.3f}" if v in variants else "" for v in (floor, OURS)
            ]
            if "device_ms" in figures and "device_ms" in variants.get(OURS, {}):
                figures = figures | {"over_ours": figures["device_ms"] / variants[OURS]["device_ms"]}
            formats = {
                "device_ms": ".4g",
                "over_ours": ".3f",
                "host_ms": ".2f",
                "error": ".1e",
                "cold_compile_s": ".0f",
                "warm_compile_s": ".0f",
                "peak_gib": ".3f",
            }
            extras = [format(figures[key], form) if key in figures else "" for key, form in formats.items()]
            out.add_row("" if row else workload, name, f"{figures['ms']:.4g}", *ratios, *extras)
        out.add_section()
    return out


def over_inductor(measurements: list[Measurement]) -> list[Table | str]:
    """Our time over Inductor's by shape and token count, and the worst row of each clock."""
    clocks = {"device_ms": "with CUDA graphs", "ms": "without CUDA graphs"}
    ratios = {
        workload: {key: own[OURS][key] / own[INDUCTOR][key] for key in clocks if key in own[OURS]}
        for workload, own in by_workload(measurements).items()
        if OURS in own and INDUCTOR in own
    }
    if not ratios:
        return []
    cells: dict[str, dict[int, str]] = {}
    for workload, own in ratios.items():
        shape, _, tokens = workload.rpartition(", tokens ")
        cells.setdefault(shape, {})[int(tokens)] = " / ".join(f"{ratio:.2f}" for ratio in own.values())
    counts, keys = sorted({count for row in cells.values() for count in row}), next(iter(ratios.values()))
    title = f"Our time over Inductor's: {' / '.join(clocks[key] for key in keys)}"
    grid = Table("tokens", *map(str, counts), title=title, box=None)
    for shape, row in cells.items():
        grid.add_row(shape, *(row.get(count, "") for count in counts))
    worst = {key: max((own[key], workload) for workload, own in ratios.items()) for key in keys}
    return [grid, *(f"Worst {clocks[key]}: {ratio:.3f}, {where}" for key, (ratio, where) in worst.items())]


def save(folder: Path, machine: dict[str, str], measurements: list[Measurement], notes: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record = {"machine": machine, "notes": notes, "measurements": [asdict(each) for each in measurements]}
    (folder / "results.json").write_text(json.dumps(record, indent=1) + "\n")


def chart(path: Path, machine: dict[str, str], measurements: list[Measurement]) -> None:
    from matplotlib.figure import Figure

    workloads = {name: variants for name, variants in by_workload(measurements).items() if BASE in variants}
    if not workloads:
        return
    heights = [len(variants) for variants in workloads.values()]
    figure = Figure(figsize=(8, 0.8 + 0.21 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(workloads), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    longest = 3  # longer bars are cut, and their labels still tell
    for panel, (workload, variants) in zip(panels, workloads.items(), strict=True):
        taxes = {name: each["ms"] / variants[BASE]["ms"] for name, each in variants.items() if name != BASE}
        colours = ["#0b6bcb" if name == OURS else "#b0b4ba" for name in taxes]
        bars = panel.barh(list(taxes), [min(tax, longest) for tax in taxes.values()], color=colours)
        panel.bar_label(bars, [f"{tax:.2f}" for tax in taxes.values()], padding=3, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_ylabel(workload, rotation=0, ha="right", va="center", fontsize=8)
        panel.set_xlim(0, longest + 0.3)
        panel.tick_params(labelsize=7, length=0)
        panel.set_frame_on(False)
    figure.align_ylabels()
    figure.suptitle(f"Time against the base model, on {machine['device']} (lower is better)", fontsize=10)
    figure.savefig(path, dpi=110)
