"""Every public function beside its best peer: eager, compiled and under grad, and its first call.

It runs on MLX's default device, and checks each result and gradient before timing it. A cell gives our
milliseconds, then the speed-up over the fastest peer and that peer's letter. Losses are in bold.
"""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import feature_workloads
import model_workloads
import ops_workloads
import signal_workloads
from contest import Contest, Timing, library_of
from first_call import first_calls
from harness import ON_GPU, machine, print_table
from libraries import LIBRARIES
from workload import Peers

from mlxbridge.msl import CORES
from mlxbridge.selftest.rows import ROWS
from mlxbridge.selftest.rows.row import Row, Size

PEERS = model_workloads.PEERS | ops_workloads.PEERS | signal_workloads.PEERS | feature_workloads.PEERS
SIZES = ("small", "large", "clips")
MODES = ("eager", "compiled", "grad")

Results = dict[tuple[str, str, str], Timing]  # by row, size and mode


def peers_of(row: Row) -> Peers:
    return PEERS.get(row.name, Peers())


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.2g}".rstrip(".")


def cell(timing: Timing) -> str:
    if timing.best is None:
        return figure(timing.ours)
    ratio = timing.peers[timing.best] / timing.ours
    speed_up = f"{figure(ratio)}×" if ratio >= 1 else f"**{figure(ratio)}×**"
    return f"{figure(timing.ours)} · {speed_up} {LIBRARIES[library_of(timing.best)].letter}"


def label(row: Row) -> str:
    return f"`{row.function}`{row.name.removeprefix(row.function)}"


def timing_lines(rows: list[Row], sizes: list[Size], verbose: bool, results: Results) -> Iterator[list[str]]:
    for row in rows:
        for size in sizes:
            for mode, timing in Contest(row, peers_of(row), size).run().items():
                results[row.name, size, mode] = timing
                if verbose:
                    peers = "; ".join(f"{name} {ms:.3g}" for name, ms in timing.peers.items())
                    print(f"{row.name}, {size}, {mode}: {timing.ours:.3g}; {peers}", file=sys.stderr)
        yield [
            label(row),
            *(cell(results[row.name, size, mode]) for size in sizes for mode in MODES),
        ]


def target_lines(rows: list[Row], results: Results) -> Iterator[list[str]]:
    for row in rows:
        timing = results[row.name, "large", "eager"]
        for name, target in peers_of(row).targets.items():
            if name in timing.peers:
                yield [label(row), name, f"{figure(timing.peers[name] / timing.ours)}×", f"{target}×"]


def first_call_lines(rows: list[Row], results: Results) -> Iterator[list[str]]:
    def line(row: Row) -> list[str]:
        best = results[row.name, "small", "eager"].best
        times = [*map(figure, first_calls(row.name, best)), "", ""]
        return [label(row), *times[:2], library_of(best or ""), *times[2:4]]

    with ThreadPoolExecutor(max(CORES // 2, 1)) as pool:
        yield from pool.map(line, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="time only these, such as sosfilt")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES[:2])
    parser.add_argument("--no-first-call", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print every peer's time")
    arguments = parser.parse_args()
    named = {name: [row for row in ROWS if row.function.endswith(f".{name}")] for name in arguments.functions}
    if unknown := [name for name, found in named.items() if not found]:
        parser.error(f"no function is called {unknown[0]}")
    rows, sizes = [row for found in named.values() for row in found] or ROWS, arguments.sizes

    results: Results = {}
    header = [machine(), *(f"{size.capitalize()}, {mode}" for size in sizes for mode in MODES)]
    print_table("Milliseconds · speed-up", header, timing_lines(rows, sizes, arguments.verbose, results))
    print("\n" + ", ".join(f"{library.letter} {name}" for name, library in LIBRARIES.items()))
    if ON_GPU and "large" in sizes:
        print_table("Targets", ["Function", "Peer", "Speed-up", "Target"], target_lines(rows, results))
    if "small" in sizes and not arguments.no_first_call:
        header = ["Function", "Cold", "Cached", "Peer", "Cold", "Cached"]
        print_table("Milliseconds for the first call", header, first_call_lines(rows, results))


if __name__ == "__main__":
    main()
