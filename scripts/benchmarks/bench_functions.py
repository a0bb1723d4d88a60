"""Every public function beside its best peer: eager, compiled and under grad, and its first call.

It runs on MLX's default device, and checks each result and gradient before timing it. A cell gives our
milliseconds, then the speed-up over the fastest peer and that peer's letter. Losses are in bold.
"""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import model_workloads
import signal_workloads
from contest import Contest, Timing, library_of
from first_call import first_calls
from harness import ON_GPU, machine, print_table
from libraries import PEERS
from workload import SIZES, Workload

from mlxbridge.msl import CORES

WORKLOADS = model_workloads.WORKLOADS + signal_workloads.WORKLOADS
MODES = ("eager", "compiled", "grad")

Results = dict[tuple[str, str, str], Timing]  # by workload, size and mode


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.2g}".rstrip(".")


def cell(timing: Timing) -> str:
    if timing.best is None:
        return figure(timing.ours)
    ratio = timing.peers[timing.best] / timing.ours
    speed_up = f"{figure(ratio)}×" if ratio >= 1 else f"**{figure(ratio)}×**"
    return f"{figure(timing.ours)} · {speed_up} {PEERS[library_of(timing.best)].letter}"


def label(workload: Workload) -> str:
    return f"`{workload.function}`{workload.name.removeprefix(workload.function)}"


def rows(workloads: list[Workload], sizes: list[str], verbose: bool, results: Results) -> Iterator[list[str]]:
    for workload in workloads:
        for size in sizes:
            for mode, timing in Contest(workload, size).run().items():
                results[workload.name, size, mode] = timing
                if verbose:
                    peers = "; ".join(f"{name} {ms:.3g}" for name, ms in timing.peers.items())
                    print(f"{workload.name}, {size}, {mode}: {timing.ours:.3g}; {peers}", file=sys.stderr)
        yield [
            label(workload),
            *(cell(results[workload.name, size, mode]) for size in sizes for mode in MODES),
        ]


def target_rows(workloads: list[Workload], results: Results) -> Iterator[list[str]]:
    for workload in workloads:
        timing = results[workload.name, "large", "eager"]
        for name, target in workload.targets.items():
            if name in timing.peers:
                yield [label(workload), name, f"{figure(timing.peers[name] / timing.ours)}×", f"{target}×"]


def first_call_rows(workloads: list[Workload], results: Results) -> Iterator[list[str]]:
    def row(workload: Workload) -> list[str]:
        best = results[workload.name, "small", "eager"].best
        times = [*map(figure, first_calls(workload.name, best)), "", ""]
        return [label(workload), *times[:2], library_of(best or ""), *times[2:4]]

    with ThreadPoolExecutor(max(CORES // 2, 1)) as pool:
        yield from pool.map(row, workloads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="time only these, such as sosfilt")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES[:2])
    parser.add_argument("--no-first-call", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print every peer's time")
    arguments = parser.parse_args()
    named = {name: [w for w in WORKLOADS if w.function.endswith(f".{name}")] for name in arguments.functions}
    if unknown := [name for name, found in named.items() if not found]:
        parser.error(f"no function is called {unknown[0]}")
    workloads, sizes = [w for found in named.values() for w in found] or WORKLOADS, arguments.sizes

    results: Results = {}
    header = [machine(), *(f"{size.capitalize()}, {mode}" for size in sizes for mode in MODES)]
    print_table("Milliseconds · speed-up", header, rows(workloads, sizes, arguments.verbose, results))
    print("\n" + ", ".join(f"{library.letter} {name}" for name, library in PEERS.items()))
    if ON_GPU and "large" in sizes:
        print_table("Targets", ["Function", "Peer", "Speed-up", "Target"], target_rows(workloads, results))
    if "small" in sizes and not arguments.no_first_call:
        header = ["Function", "Cold", "Cached", "Peer", "Cold", "Cached"]
        print_table("Milliseconds for the first call", header, first_call_rows(workloads, results))


if __name__ == "__main__":
    main()
