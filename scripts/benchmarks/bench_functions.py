"""Every public function beside its best peer: eager, compiled and under grad, and its first call.

It runs on MLX's default device, and checks each result and gradient before timing it. A cell gives our
milliseconds, then the speed-up over the fastest peer and that peer's letter. Losses are in bold.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.synchronize import Barrier, Lock

import feature_workloads
import model_workloads
import ops_workloads
import records
import signal_workloads
from contest import Contest, library_of
from first_call import first_calls
from harness import machine, print_row, print_table
from libraries import LIBRARIES
from records import FIRST_CALLS, MODES, Record, figure, label

from mlxbridge.msl import CORES
from mlxbridge.selftest.rows import ROWS
from mlxbridge.selftest.rows.row import Row

PEERS = model_workloads.PEERS | ops_workloads.PEERS | signal_workloads.PEERS | feature_workloads.PEERS
SIZES = ("small", "large", "clips")


def cell(record: Record) -> str:
    if record.best is None:
        return figure(record.ms)
    speed_up = f"{figure(record.speed_up)}×"
    letter = LIBRARIES[library_of(record.best)].letter
    return f"{figure(record.ms)} · {speed_up if record.speed_up >= 1 else f'**{speed_up}**'} {letter}"


def chosen_rows(functions: list[str]) -> list[Row]:
    return [row for row in ROWS if not functions or row.function.partition(".")[2] in functions]


def time_rows(options: argparse.Namespace, job: int, all_checked: Barrier, device: Lock) -> None:
    """One process's share. All of them compile and check at once, and then take turns on the device."""
    contests = [Contest(row, PEERS[row.name]) for row in chosen_rows(options.functions)[job :: options.jobs]]
    sound = []
    for contest in contests:
        try:
            contest.check(options.sizes)
            sound.append(contest)
        except Exception as error:
            print(f"{contest.row.name} FAILED: {error!r}", file=sys.stderr)
    all_checked.wait()
    for contest in sound:
        inputs = {size: contest.row.inputs(size) for size in options.sizes}
        with device:
            found = [record for size in inputs for record in contest.time(size, inputs[size])]
            print_row([label(contest.row.name), *map(cell, found)])
            if options.save:
                records.update(found)
    sys.exit(len(sound) < len(contests))


def time_in_processes(options: argparse.Namespace) -> bool:
    """Returns whether every result was right."""
    print_table(
        "Milliseconds · speed-up", ["", *(f"{size}, {mode}" for size in options.sizes for mode in MODES)], []
    )
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(options.jobs), context.Lock()
    jobs = [context.Process(target=time_rows, args=(options, job, *shared)) for job in range(options.jobs)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    print("\n" + ", ".join(f"{library.letter} {name}" for name, library in LIBRARIES.items()))
    return not any(job.exitcode for job in jobs)


def time_first_calls(options: argparse.Namespace) -> None:
    print_table("Milliseconds for the first call", ["", *FIRST_CALLS], [])
    names = [row.name for row in chosen_rows(options.functions)]
    # A first call builds on two cores at once.
    with ThreadPoolExecutor(max(CORES // 2, 1)) as pool:
        for name, times in zip(names, pool.map(first_calls, names), strict=True):
            print_row([label(name), *map(figure, times)])
            if options.save:
                calls = zip(FIRST_CALLS, times, strict=True)
                records.update(Record(machine(), name, "small", call, ms, {}) for call, ms in calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="time only these, such as sosfilt")
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=SIZES)
    parser.add_argument("--no-first-call", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile and check at once")
    parser.add_argument(
        "--save", action="store_true", help="update docs/: the data, the chart and the tables"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.functions if not chosen_rows([name])]:
        parser.error(f"no function is called {unknown[0]}")

    all_right = not options.sizes or time_in_processes(options)
    if not options.no_first_call:
        time_first_calls(options)
    if options.save:
        import report

        report.main()
    sys.exit(not all_right)


if __name__ == "__main__":
    main()
