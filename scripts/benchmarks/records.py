"""The data file that `bench_functions.py` writes, and that the chart and the tables are made from."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[2] / "docs"
DATA = DOCS / "speed.csv"

MODES = ("eager", "compiled", "grad")
FIRST_CALLS = ("cold", "cached")
_COLUMNS = ("machine", "function", "size", "mode", "ms", "speed-up", "peers' ms, fastest first")


class Record(NamedTuple):
    """Milliseconds: ours, and by name those of the peers."""

    machine: str
    function: str
    size: str
    mode: str
    ms: float
    peers: dict[str, float]

    @property
    def best(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def speed_up(self) -> float | None:
        return self.peers[self.best] / self.ms if self.best else None


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.2g}".rstrip(".")


def label(name: str) -> str:
    """A row's name in Markdown."""
    function, comma, given = name.partition(",")
    return f"`{function}`{comma}{given}"


def read(path: Path = DATA) -> list[Record]:
    def peers(text: str) -> dict[str, float]:
        return {
            name: float(ms) for name, _, ms in (part.rpartition(" ") for part in text.split("; ") if part)
        }

    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        _, *lines = csv.reader(file)
    return [Record(*line[:4], float(line[4]), peers(line[6])) for line in lines]


def update(new: Iterable[Record], path: Path = DATA) -> None:
    """Replace what the file has for the same machine, function, size and mode."""
    records = {record[:4]: record for record in (*read(path), *new)}
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for _, record in sorted(records.items()):
            peers = "; ".join(
                f"{name} {record.peers[name]:.4g}" for name in sorted(record.peers, key=record.peers.get)
            )
            writer.writerow(
                [*record[:4], f"{record.ms:.4g}", f"{record.speed_up:.2f}" if peers else "", peers]
            )
