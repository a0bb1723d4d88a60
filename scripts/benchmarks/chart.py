"""Draws docs/speed.svg from the tables of `bench_functions.py` in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DOCS = Path(__file__).parents[2] / "docs"
MODES = {"eager": ("o", "#0072b2"), "compiled": ("x", "#d55e00"), "grad": ("^", "#009e73")}
# Speed-ups past these are drawn on them.
LEAST, MOST = 1 / 32, 32

# By function, the speed-up in each column, or None where there is no peer.
Table = dict[str, list[float | None]]


def tables(page: str) -> dict[str, Table]:
    """Each table of speed-ups, under the machine that its corner names."""
    found = {}
    for machine, body in re.findall(r"^\| ([^|]+) \| Small, eager .*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE):
        rows = [line.strip("| ").split(" | ") for line in body.splitlines()]
        found[machine] = {label(name): list(map(speed_up, cells)) for name, *cells in rows}
    return found


def label(name: str) -> str:
    """The function, and what tells its rows apart if it has several."""
    return name.split("`")[1] + "".join(f" ({word})" for word in ("learnt", "state") if word in name)


def speed_up(cell: str) -> float | None:
    ratio = re.search(r"([\d.,]+)×", cell)
    return float(ratio[1].replace(",", "")) if ratio else None


def draw(axes: Axes, title: str, table: Table, first_column: int) -> None:
    for column, (mode, (marker, colour)) in enumerate(MODES.items(), first_column):
        points = [
            (min(max(row[column], LEAST), MOST), y) for y, row in enumerate(table.values()) if row[column]
        ]
        axes.scatter(*zip(*points, strict=True), s=22, marker=marker, color=colour, label=mode, zorder=3)
    axes.axvspan(LEAST / 2, 1, color="#f3e3e0")
    axes.axvline(2, color="grey", linestyle=":")
    axes.set(title=title, xscale="log", xlim=(LEAST / 1.3, MOST * 1.3), ylim=(len(table), -1))
    axes.set_xticks([1 / 32, 1 / 4, 1, 2, 8, 32], ["≤1/32", "1/4", "1", "2", "8", "≥32"])
    axes.set_yticks(range(len(table)), table)
    axes.minorticks_off()
    axes.grid(axis="y", color="#dddddd", linewidth=0.5)


def main() -> None:
    found = tables((DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "fixed"})
    figure, panels = plt.subplots(1, 2 * len(found), figsize=(12, 9), sharey=True, layout="constrained")
    for i, (machine, table) in enumerate(found.items()):
        for j, size in enumerate(("small", "large")):
            draw(panels[2 * i + j], f"{machine}, {size}", table, j * len(MODES))
    figure.supxlabel("Speed-up over the fastest peer. Shaded: a loss. Dotted: the aim.")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(MODES))
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
