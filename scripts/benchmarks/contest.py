"""Checks one row, and times it beside its peers."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from harness import ON_GPU, WrongResult, checked_error, machine, measure, time_once
from libraries import OURS, Library, peer
from records import MODES, Record
from workload import Peers

from mlxbridge.selftest.case import Case
from mlxbridge.selftest.rows.row import Form, Row, Size

LIMIT = 2e-5
SLOPE_LIMIT = 2.5e-4
# Peers round their coefficients to float32, and may multiply in TF32.
PEER_LIMIT = 2e-2
# A peer whose one call is this many times slower than the best, or this slow, is not timed again.
_HOPELESS, _SLOW_MS = 3, 300
# A call as short as this may have met a pause, so it always is.
_SHORT_MS = 10
# One that is this slow on small inputs would take minutes, or all memory, on the others.
_SLOW_WHEN_SMALL_MS = 25 if ON_GPU else 250
_SECONDS = 0.03 if ON_GPU else 0.15


def library_of(name: str) -> str:
    return name.partition(",")[0]


def first(results: Any) -> Any:
    return results[0] if isinstance(results, tuple | list) else results


class Entrant:
    """A form in its library, with the inputs on that library's device."""

    def __init__(self, library: Library, form: Form, inputs: Sequence[np.ndarray]) -> None:
        self.library, self.arrays = library, [library.array(x) for x in inputs]
        self.function = library.prepared(partial(form, library))

    def waited(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        def call() -> Any:
            self.library.wait(results := function(*arguments))
            return results

        return call

    def forward(self, transform: Callable[..., Any] = lambda function: function) -> Callable[[], Any]:
        return self.waited(transform(self.function), *self.arrays)

    def backward(self) -> Callable[[], Any]:
        """The forward and the backward pass. The cotangent is the result."""
        cotangent = first(self.forward()())
        return self.waited(
            self.library.gradients, lambda *x: first(self.function(*x)), self.arrays, cotangent
        )

    def sample(self, results: Any) -> list[np.ndarray]:
        """The first row of each array."""
        return [self.library.host(x[:1]) for x in results]


class Contest:
    def __init__(self, row: Row, peers: Peers) -> None:
        self.row, self.peers = row, peers
        self._expected: dict[Size, np.ndarray] = {}
        self._too_slow: set[tuple[str, str]] = set()

    def check(self, sizes: Sequence[Size]) -> None:
        """Raise unless our results are right. The peers run once too, so that their code is compiled."""
        for size in sizes:
            ours = Entrant(OURS, self.row.call, inputs := self.row.inputs(size))
            case = self._first_row(ours, inputs)
            (expected,) = case.expected()
            self._expected[size] = expected
            for call in (ours.forward(), ours.forward(mx.compile)):
                checked_error(first(call())[:1], expected, max(LIMIT, self.row.tolerance))
            if not (error := case.gradient_error()) <= SLOPE_LIMIT:
                raise WrongResult(f"the gradient is off by {error:.1e} of its size")
        del ours, case, call
        OURS.release()
        for _, entrant in self._peers(self.row.inputs("small")):
            with suppress(Exception):  # `time` reports it
                entrant.backward()()

    def time(self, size: Size, inputs: Sequence[np.ndarray]) -> list[Record]:
        """At a size that has been checked."""
        ours = Entrant(OURS, self.row.call, inputs)
        calls = ours.forward(), ours.forward(mx.compile), ours.backward()
        times = [measure(call, _SECONDS, min) for call in calls]
        # By now the calls are replayed.
        checked_error(first(calls[0]())[:1], self._expected[size], max(LIMIT, self.row.tolerance))
        expected = {"forward": [self._expected[size]], "backward": ours.sample(calls[2]())}
        del ours, calls
        OURS.release()

        peers: dict[str, dict[str, float]] = {"forward": {}, "backward": {}}
        for name, entrant in self._peers(inputs):
            for direction, found in peers.items():
                if (name, direction) in self._too_slow:
                    break
                self._time_peer(name, entrant, getattr(entrant, direction), expected[direction], found)
                if name not in found:
                    break
                if size == "small" and found[name] > _SLOW_WHEN_SMALL_MS:
                    self._too_slow.add((name, direction))
            library, entrant = entrant.library, None
            library.release()
        return [
            Record(
                machine(), self.row.name, size, mode, ms, peers["backward" if mode == "grad" else "forward"]
            )
            for mode, ms in zip(MODES, times, strict=True)
        ]

    def _first_row(self, whole: Entrant, inputs: Sequence[np.ndarray]) -> Case:
        """Our call at full size, as a function of the first row: the oracle has time for no more."""
        batched = self.row.batched

        def ours(*arrays: mx.array) -> mx.array:
            joined = [
                mx.concatenate([x, whole.arrays[i][1:]]) if i in batched else x for i, x in enumerate(arrays)
            ]
            return first(whole.function(*joined))[:1]

        case = self.row.case()
        inputs = [x[:1] if i in batched else x for i, x in enumerate(inputs)]
        return replace(case, function=ours, oracle=lambda *x: first(case.oracle(*x)), inputs=inputs)

    def _peers(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[str, Entrant]]:
        for name, form in self.peers.forms.items():
            if library := peer(library_of(name)):
                yield name, Entrant(library, form, inputs)

    def _time_peer(
        self,
        name: str,
        entrant: Entrant,
        make_call: Callable[[], Callable[[], Any]],
        expected: list[np.ndarray],
        times: dict[str, float],
    ) -> None:
        """Add its time to `times`. A peer that fails or is wrong is named, and left out."""
        try:
            results = (call := make_call())()
            results = entrant.sample(results if len(expected) > 1 else [first(results)])
            for result, wanted in zip(results, expected, strict=True):
                if name not in self.peers.inexact and wanted.any():
                    checked_error(result, wanted, PEER_LIMIT)
        except NotImplementedError:
            return
        except Exception as error:
            print(f"{self.row.name}: {name} is left out: {str(error)[:120]}", file=sys.stderr)
            return
        once = time_once(call)
        worth_repeating = once < min(_HOPELESS * min(times.values(), default=once), _SLOW_MS)
        times[name] = measure(call, _SECONDS, min) if worth_repeating or once < _SHORT_MS else once
