"""Checks one row at one size, and times it beside its peers."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from harness import WrongResult, checked_error, measure, time_once
from libraries import OURS, Library, peer
from workload import Peers

from mlxbridge.selftest.case import Case
from mlxbridge.selftest.rows.row import Form, Row, Size

LIMIT = 2e-5
SLOPE_LIMIT = 2.5e-4
# Peers round their coefficients to float32, and may multiply in TF32.
PEER_LIMIT = 2e-2
# A peer whose one call is this many times slower than the best, or this slow, is not timed again.
_HOPELESS, _SLOW_MS = 3, 300
_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    """Milliseconds."""

    ours: float
    peers: dict[str, float]

    @property
    def best(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)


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
    def __init__(self, row: Row, peers: Peers, size: Size) -> None:
        self.row, self.peers, self.inputs = row, peers, row.inputs(size)
        self.ours = Entrant(OURS, row.call, self.inputs)

    def run(self) -> dict[str, Timing]:
        case, ours = self._first_row(), {}
        (expected,) = case.expected()
        for mode, call in (("eager", self.ours.forward()), ("compiled", self.ours.forward(mx.compile))):
            checked_error(first(call())[:1], expected, max(LIMIT, self.row.tolerance))
            ours[mode] = measure(call, _SECONDS)
        if not (error := case.gradient_error()) <= SLOPE_LIMIT:
            raise WrongResult(f"the gradient is off by {error:.1e} of its size")
        ours["grad"] = measure(call := self.ours.backward(), _SECONDS)
        gradients = self.ours.sample(call())
        del call
        OURS.release()

        forward: dict[str, float] = {}
        backward: dict[str, float] = {}
        for name, entrant in self._peers():
            self._time_peer(name, entrant, entrant.forward, [expected], forward)
            if name in forward:
                self._time_peer(name, entrant, entrant.backward, gradients, backward)
            entrant.library.release()
        return {mode: Timing(ms, backward if mode == "grad" else forward) for mode, ms in ours.items()}

    def _first_row(self) -> Case:
        """Our call at full size, as a function of the first row: the oracle has time for no more."""
        batched, whole = self.row.batched, self.ours.arrays

        def ours(*arrays: mx.array) -> mx.array:
            joined = [mx.concatenate([x, whole[i][1:]]) if i in batched else x for i, x in enumerate(arrays)]
            return first(self.ours.function(*joined))[:1]

        case = self.row.case()
        inputs = [x[:1] if i in batched else x for i, x in enumerate(self.inputs)]
        return replace(case, function=ours, oracle=lambda *x: first(case.oracle(*x)), inputs=inputs)

    def _peers(self) -> Iterator[tuple[str, Entrant]]:
        for name, form in self.peers.forms.items():
            if library := peer(library_of(name)):
                yield name, Entrant(library, form, self.inputs)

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
        times[name] = measure(call, _SECONDS) if worth_repeating else once
