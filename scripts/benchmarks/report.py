"""Draws docs/speed.svg, and rewrites the marked tables of docs/benchmarks.md, from docs/speed.csv."""

import re
from collections.abc import Callable, Iterable, Iterator
from statistics import median

import records
from bench_functions import PEERS
from records import DOCS, MODES, Record, figure, label

from mlxbridge.selftest.rows import ROWS

HEADLINES = (
    "ssm.ssm_step",
    "ssm.ssm_scan",
    "ssm.gated_delta_scan, a gate per head",
    "ssm.selective_scan",
    "signal.sosfilt, 4 sections",
    "signal.sosfiltfilt",
    "signal.resample_poly, 160/441",
    "signal.fftconvolve, 4097 taps",
    "signal.stft, 512, hop 128",
    "signal.welch, 512",
    "signal.hilbert",
    "features.mel_spectrogram, 400, hop 160, 80 mels",
    "features.fbank, 80 mels",
)
# The least speed-up that is no miss.
FLOORS = {"small": 0.8, "large": 1, "clips": 1}
AIM = 2
LONGEST_FIRST_CALL_MS = 3000

_MARKERS = {"eager": ("o", "#0072b2"), "compiled": ("x", "#d55e00"), "grad": ("^", "#009e73")}
_LEAST, _MOST = 1 / 4, 32  # speed-ups past these are drawn on them

Table = Iterator[list[str]]


def machines(data: list[Record]) -> list[str]:
    return sorted({record.machine for record in data}, reverse=True)


def having(data: Iterable[Record], **fields: str) -> list[Record]:
    return [
        record for record in data if all(getattr(record, name) == value for name, value in fields.items())
    ]


def ratio(record: Record) -> str:
    return f"{figure(record.speed_up)}×"


def headlines(data: list[Record]) -> Table:
    """For the machines on which all of them have been timed."""
    timed = [m for m in machines(data) if all(having(data, machine=m, function=f) for f in HEADLINES)]
    columns = [(machine, mode) for machine in timed for mode in ("eager", "grad")]
    yield ["Large inputs", *(f"{machine}: {mode}" for machine, mode in columns)]
    for function in HEADLINES:
        line = [label(function)]
        for machine, mode in columns:
            (record,) = having(data, machine=machine, function=function, size="large", mode=mode)
            against = f", {ratio(record)} {record.best.partition(',')[0]}" if record.best else ""
            line.append(f"{figure(record.ms)} ms{against}")
        yield line


def counts(data: list[Record]) -> Table:
    yield ["Machine", "Inputs", "Timings with a peer", "Median speed-up", f"At least {AIM}×", "Misses"]
    for machine in machines(data):
        for size, floor in FLOORS.items():
            if found := [
                record.speed_up for record in having(data, machine=machine, size=size) if record.best
            ]:
                at_aim = sum(speed_up >= AIM for speed_up in found)
                misses = f"{sum(speed_up < floor for speed_up in found)} under {floor}×"
                share = f"{at_aim} ({at_aim / len(found):.0%})"
                yield [machine, size, str(len(found)), f"{figure(median(found))}×", share, misses]


def misses(data: list[Record]) -> Table:
    yield ["Machine", "Function", "Speed-ups"]
    missed = [record for record in data if record.best and record.speed_up < FLOORS[record.size]]
    for machine in machines(data):
        for function in PEERS:
            if found := having(missed, machine=machine, function=function):
                yield [
                    machine,
                    label(function),
                    "; ".join(f"{r.size} {r.mode} {r.speed_up:.2f}×" for r in found),
                ]


def named_targets(data: list[Record]) -> Table:
    yield ["GPU, large, eager", "Peer", "Speed-up", "Target"]
    for record in having(data, size="large", mode="eager"):
        for peer, target in PEERS[record.function].targets.items():
            if peer in record.peers and not record.machine.endswith("cores"):
                yield [
                    label(record.function),
                    peer,
                    f"{figure(record.peers[peer] / record.ms)}×",
                    f"{target}×",
                ]


def first_calls(data: list[Record]) -> Table:
    yield ["Machine", "Cold, median", "Cold, longest", "Over 3 s", "Cached, median", "Cached, longest"]
    for machine in machines(data):
        cold, cached = (having(data, machine=machine, mode=mode) for mode in records.FIRST_CALLS)
        if cold:
            over = f"{sum(record.ms > LONGEST_FIRST_CALL_MS for record in cold)} of {len(cold)}"
            yield [machine, *_median_and_longest(cold), over, *_median_and_longest(cached)]


def _median_and_longest(calls: list[Record]) -> tuple[str, str]:
    longest = max(calls, key=lambda record: record.ms)
    name = label(longest.function.partition(",")[0])
    return f"{figure(median(record.ms for record in calls) / 1e3)} s", f"{figure(longest.ms / 1e3)} s, {name}"


TABLES: dict[str, Callable[[list[Record]], Table]] = {
    table.__name__: table for table in (headlines, counts, misses, named_targets, first_calls)
}


def with_tables(page: str, data: list[Record]) -> str:
    """A table lies between `<!-- name -->` and `<!-- end -->`."""

    def table(found: re.Match[str]) -> str:
        header, *lines = TABLES[found[1]](data)
        text = "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))
        return f"<!-- {found[1]} -->\n{text}<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", table, page, flags=re.DOTALL)


def draw(data: list[Record]) -> None:
    import matplotlib.pyplot as plt

    names = [row.name for row in ROWS if any(record.best for record in having(data, function=row.name))]
    views = [(machine, size) for machine in machines(data) for size in ("large", "small")]
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "fixed"})
    chart, panels = plt.subplots(1, len(views), figsize=(13, 10), sharey=True, layout="constrained")
    for axes, (machine, size) in zip(panels, views, strict=True):
        for mode, (marker, colour) in _MARKERS.items():
            found = [record for record in having(data, machine=machine, size=size, mode=mode) if record.best]
            across = [min(max(record.speed_up, _LEAST), _MOST) for record in found]
            down = [names.index(record.function) for record in found]
            axes.scatter(across, down, s=22, marker=marker, color=colour, label=mode, zorder=3)
        axes.axvspan(_LEAST / 2, 1, color="#f3e3e0")
        axes.axvline(AIM, color="grey", linestyle=":")
        axes.set(title=f"{machine}\n{size} inputs", xscale="log", xlim=(_LEAST / 1.3, _MOST * 1.3))
        axes.set_xticks([1 / 4, 1, 2, 8, 32], ["≤1/4", "1", "2", "8", "≥32"])
        axes.minorticks_off()
        axes.grid(axis="y", color="#dddddd", linewidth=0.5)
    panels[0].set_yticks(range(len(names)), [name.partition(".")[2] for name in names])
    panels[0].set_ylim(len(names), -1)
    chart.supxlabel("Speed-up over the fastest peer. Shaded: a loss. Dotted: the aim.")
    chart.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(MODES))
    chart.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    data = records.read()
    page = DOCS / "benchmarks.md"
    page.write_text(with_tables(page.read_text(encoding="utf-8"), data), encoding="utf-8")
    draw(data)


if __name__ == "__main__":
    main()
