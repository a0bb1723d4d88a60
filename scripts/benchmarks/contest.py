"""Checks one workload at one size, and times it beside its peers."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from harness import WrongResult, checked_error, measure, time_once
from libraries import ORACLE, OURS, Library, peer
from workload import Form, Workload, noise

LIMIT = 2e-5
SLOPE_LIMIT = 1e-3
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

    def backward(self, cotangent: Any = None) -> Callable[[], Any]:
        """The forward and the backward pass. The cotangent is the result, unless given."""
        cotangent = first(self.forward()()) if cotangent is None else cotangent
        return self.waited(
            self.library.gradients, lambda *x: first(self.function(*x)), self.arrays, cotangent
        )

    def sample(self, results: Any) -> list[np.ndarray]:
        """The first row of each array."""
        return [self.library.host(x[:1]) for x in results]


class Contest:
    def __init__(self, workload: Workload, size: str) -> None:
        self.workload, self.inputs = workload, workload.inputs(size)
        self.ours = Entrant(OURS, workload.call, self.inputs)
        # The oracle takes the first row alone, which is all that it has time for.
        self.point = [ORACLE.array(x) for x in self._first_rows(self.inputs)]
        self.oracle = partial(workload.oracle or workload.call, ORACLE)

    def run(self) -> dict[str, Timing]:
        expected, ours = first(self.oracle(*self.point)), {}
        for mode, call in (("eager", self.ours.forward()), ("compiled", self.ours.forward(mx.compile))):
            checked_error(first(call())[:1], expected, LIMIT)
            ours[mode] = measure(call, _SECONDS)
        self._check_gradients()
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

    def _first_rows(self, arrays: Sequence[Any]) -> list[Any]:
        return [x[:1] if i in self.workload.batched else x for i, x in enumerate(arrays)]

    def _check_gradients(self) -> None:
        """Against a central difference of the oracle, along one direction through every input."""
        y = first(self.ours.forward()())
        cotangent = mx.concatenate([y[:1], mx.zeros_like(y[1:])])
        gradients = [ORACLE.array(np.array(g)) for g in self._first_rows(self.ours.backward(cotangent)()[1:])]
        directions = [noise(x.shape, 7) * np.abs(x) for x in self.point]
        smooth = partial(self.workload.slope, ORACLE) if self.workload.slope else self.oracle

        def loss(step: float) -> float:
            moved = (x + step * d for x, d in zip(self.point, directions, strict=True))
            return np.vdot(np.array(y[:1]), first(smooth(*moved))).real

        terms = np.concatenate([(g.real * d).ravel() for g, d in zip(gradients, directions, strict=True)])
        error = abs(terms.sum() - (loss(1e-6) - loss(-1e-6)) / 2e-6) / np.linalg.norm(terms)
        if not error <= SLOPE_LIMIT:
            raise WrongResult(f"the gradient is off by {error:.1e} of its size")

    def _peers(self) -> Iterator[tuple[str, Entrant]]:
        for name, form in self.workload.peers.items():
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
                if name not in self.workload.inexact and wanted.any():
                    checked_error(result, wanted, PEER_LIMIT)
        except NotImplementedError:
            return
        except Exception as error:
            print(f"{self.workload.name}: {name} is left out: {str(error)[:120]}", file=sys.stderr)
            return
        once = time_once(call)
        worth_repeating = once < min(_HOPELESS * min(times.values(), default=once), _SLOW_MS)
        times[name] = measure(call, _SECONDS) if worth_repeating else once
