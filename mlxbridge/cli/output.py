"""Reports go to standard output; progress and errors to standard error."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any


def one_line(text: str) -> str:
    """Names come from files, and must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def report(options: Namespace, facts: dict[str, Any], lines: Iterable[str]) -> None:
    if options.json:
        # JSON has no NaN or infinity, so they become null.
        print(json.dumps(json.loads(json.dumps(facts), parse_constant=lambda _: None), indent=2))
        return
    for line in lines:
        print(" " * (len(line) - len(line.lstrip(" "))) + one_line(line))


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function to call as each stage starts. What a user's code prints stays out of the report."""
    with redirect_stdout(sys.stderr), (_spinners if sys.stderr.isatty() else _log)() as stage:
        yield stage


@contextmanager
def _log() -> Iterator[Callable[[str], None]]:
    start = time.monotonic()
    yield lambda stage: print(f"[{time.monotonic() - start:5.1f} s] {stage}", file=sys.stderr, flush=True)


@contextmanager
def _spinners() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(finished_text="✓"), TextColumn("{task.description}", markup=False)
    display = Progress(*columns, TimeElapsedColumn(), console=Console(file=sys.stderr))

    def finish() -> None:
        for task in display.task_ids:
            display.update(task, completed=1)

    def begin(stage: str) -> None:
        finish()
        display.add_task(stage, total=1)
        display.start()  # not sooner, as a download draws a bar of its own

    try:
        yield begin
        finish()
    finally:
        display.stop()
