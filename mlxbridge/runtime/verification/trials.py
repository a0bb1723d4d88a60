"""The inputs that a function is tried on: the user's examples, and probes made from the first of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.graph.recurrent import step_count
from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.signature import Call
from mlxbridge.runtime.verification.roles import Role, roles, state_pairs

Inputs = list[mx.array]
Change = Callable[[np.ndarray, Role], np.ndarray]

# Their indices are not checked, or they may abort on a singular matrix, so they get only gentle probes.
_UNGUARDED = frozenset({"Cholesky", "CustomKernel", "Eig", "Eigh", "Host", "Inverse", "QRF", "SVD"})
_SHORTEST_TONE = 64
_TONE = 440 / 16_000  # cycles a sample
# The first rung of each ladder has to work. A last one far beyond the others shows if there is any limit.
_LEVELS = {
    "louder": (3, 16, 64, 256, 1024, 4096, 16384, 2**24),
    "quieter": (0.1, 2**-7, 2**-11, 2**-14, 2**-24),
    "offset": (1, 4, 16, 64, 256, 1024, 4096, 16384),
}
# A costly function takes these rungs, and the others only to find where it starts to fail.
_STRIDES = {"louder": (256, 16384, 2**24), "quieter": (2**-14, 2**-24), "offset": (16384,)}
_MOST_LADDERS = 8
_DRAWS = 8
# How many nodes are run, in all, to follow a state.
_STEP_BUDGET = 30_000
_STEPS = range(8, 301)


@dataclass(eq=False)
class Trial:
    """One call or, with `state`, a run of calls in which some outputs become the next inputs."""

    name: str
    inputs: Inputs
    is_probe: bool = True
    state: Mapping[int, int] = field(default_factory=dict)
    later: Sequence[Inputs] = ()
    is_strict: bool = False  # even if it is a probe of a large model

    def results(self, run: Callable[[Inputs], Sequence[mx.array]]) -> list[np.ndarray]:
        """Those of several calls are stacked."""
        outputs = run(self.inputs)
        if not self.later:
            return list(map(on_host, outputs))
        history = [list(map(on_host, outputs))]
        for inputs in map(list, self.later):
            for output, place in self.state.items():
                inputs[place] = outputs[output]
            outputs = run(inputs)
            history.append(list(map(on_host, outputs)))
        return [np.stack(steps) for steps in zip(*history, strict=True)]


@dataclass(eq=False)
class Ladder:
    """Ever more extreme versions of one call. `stops` are the rungs to try first."""

    kind: Literal["louder", "quieter", "offset"]
    places: Sequence[int]
    rungs: list[Trial]
    stops: list[int]

    def is_far(self, rung: int) -> bool:
        return self.kind != "offset" and rung == len(self.rungs) - 1


def examples(call: Call) -> list[Trial]:
    return [Trial(name, inputs, is_probe=False) for name, inputs in call.examples.items()]


class Probes:
    """Seeded, so that a function converts to the same package every time.

    An input that `draft` does not read is varied as `like` reads it, which is the same at another size.
    """

    def __init__(self, draft: Draft, is_costly: bool, like: Draft | None = None) -> None:
        self._draft = draft
        self._is_costly = is_costly
        self._is_gentle = any(node.op in _UNGUARDED for node in draft.graph.nodes)
        self._roles = roles(draft)
        for i, role in enumerate(roles(like) if like else ()):
            self._roles[i] = self._roles[i] if draft.graph.inputs[i] in draft.flow.consumers else role
        self._names = [spec.name for spec in draft.call.specs]
        self._random = np.random.default_rng(0)

    @cached_property
    def _base(self) -> Inputs:
        """The example with rounding of its own, or noise in place of a dummy that is all one value."""

        def lively(x: np.ndarray, _: Role) -> np.ndarray:
            noise = self._random.standard_normal(x.shape)
            is_dummy = x.size > 1 and (x == x.flat[0]).all()
            return noise * (abs(x.flat[0]) or 1) if is_dummy or not x.any() else x * (1 + noise / 100)

        return self._changed(self._draft.call.inputs, {"signal": lively})

    def fresh(self, name: str, gain: float = 1) -> Trial:
        """One ordinary call that has nothing in common with the example, which may be a dummy."""
        random = self._random
        changes: dict[str, Change] = {
            "signal": lambda x, role: x if self._is_gentle else gain * self._shuffled(x, role),
            "image": lambda x, _: (x + random.integers(256, size=x.shape)) // 2,
            "ids": lambda x, role: random.integers(role.last + 1, size=x.shape),
            "mask": _masking(0.8),
            "additive mask": _masking(0.8),
        }
        return Trial(name, self._changed(self._base, changes))

    def ordinary(self) -> list[Trial]:
        """Inputs that any caller might bring. Those that would change nothing are left out."""
        kinds = {role.kind for role in self._roles}
        return [
            Trial(name, self._changed(self._base, changes))
            for name, changes in self._ordinary()
            if not kinds.isdisjoint(changes)
        ]

    def _ordinary(self) -> Iterator[tuple[str, Mapping[str, Change]]]:
        random = self._random
        if self._is_gentle:
            yield "nearby values", {"signal": lambda x, _: x}
            return
        yield (
            "shuffled values",
            {"signal": self._shuffled},
        )
        # Rounding is magnified on rare inputs, so a function that is quick to run gets more draws.
        for draw in range(0 if self._is_costly else _DRAWS):
            yield (
                f"shuffle {draw + 2}",
                {"signal": self._noise, "mask": self._any_mask, "additive mask": self._any_mask},
            )
        yield "random pixels", {"image": lambda x, _: random.integers(256, size=x.shape)}
        yield "a dim image", {"image": lambda x, _: x // 16}
        yield "a black image", {"image": lambda x, _: 0 * x}
        yield "a white image", {"image": lambda x, _: 0 * x + 255}
        yield "stripes", {"image": lambda x, _: 0 * x + 255 * (np.arange(x.shape[2]) // 4 % 2)[:, None]}
        yield "silence", dict.fromkeys(("signal", "cache"), lambda x, _: 0 * x)
        pairs = zip(self._base, self._roles, strict=True)
        if any(role.kind == "signal" and max(x.shape, default=0) >= _SHORTEST_TONE for x, role in pairs):
            yield "a pure tone", {"signal": _tone}
        # Special tokens have low ids, and it is they that excite a model's outliers.
        for name in ("other ids", "more ids"):
            yield (
                name,
                {"ids": lambda x, role: np.exp(random.uniform(0, math.log(role.last + 2), x.shape)) - 1},
            )
        yield "uniform ids", {"ids": lambda x, role: random.integers(role.last + 1, size=x.shape)}
        for name, share in (("masks all on", 1), ("masks half on", 0.5), ("masks all off", 0)):
            yield name, {"mask": _masking(share), "additive mask": _masking(share)}
        yield "position 0", {"position": lambda x, _: x - x.min()}
        yield "the last position", {"position": lambda x, role: x - x.max() + role.last}

    def _shuffled(self, x: np.ndarray, _: Role) -> np.ndarray:
        return self._random.permutation(x.reshape(-1)).reshape(x.shape)

    def _noise(self, x: np.ndarray, _: Role) -> np.ndarray:
        """Shuffled too, and then halved or doubled at most."""
        return self._shuffled(x, _) * 2 ** self._random.uniform(-1, 1)

    def _any_mask(self, x: np.ndarray, role: Role) -> np.ndarray:
        return _masking(self._random.uniform())(x, role)

    def over_steps(self) -> list[Trial]:
        """A function that returns its own state may be right for one step, and drift over many."""
        state = state_pairs(self._draft)
        if not state or self._draft.choices or self._is_gentle:
            return []
        affordable = 0 if self._is_costly else _STEP_BUDGET // (step_count(self._draft.graph) + 1)
        count = min(max(affordable, _STEPS[0]), _STEPS[-1])
        calls = [self._changed(self._base, {"signal": self._shuffled}) for _ in range(count)]
        for place in state.values():
            calls[0][place] = self._draft.call.inputs[place]
        return [Trial(f"{count} steps with its own state", calls[0], state=state, later=calls[1:])]

    def ladders(self) -> list[Ladder]:
        """For each signal alone, and then for all together."""
        state = set(state_pairs(self._draft).values())
        flow, float16 = self._draft.flow, self._draft.float16
        places = [
            i
            for i, (x, role) in enumerate(zip(flow.graph.inputs, self._roles, strict=True))
            if role.kind == "signal" and i not in state and not float16.isdisjoint(flow.after([x]))
        ]
        groups = [[i] for i in places] if len(places) <= _MOST_LADDERS else []
        groups += [places] if len(places) > 1 else []
        kinds: list[Literal["louder", "quieter", "offset"]] = ["louder", "quieter", "offset"]
        return [
            self._ladder(kind, group) for group in groups for kind in kinds[: 2 if self._is_gentle else 3]
        ]

    def _ladder(self, kind: Literal["louder", "quieter", "offset"], places: Sequence[int]) -> Ladder:
        subject = self._names[places[0]] if len(places) == 1 else "all inputs"
        rungs = []
        for level in _LEVELS[kind]:
            inputs = list(self._base)
            for i in places:
                x = inputs[i].astype(mx.complex64 if inputs[i].dtype == mx.complex64 else mx.float32)
                moved = x + level * mx.sqrt(mx.abs(x).square().mean()) if kind == "offset" else x * level
                inputs[i] = moved.astype(inputs[i].dtype)
            name = f"{subject} plus {level} RMS" if kind == "offset" else f"{subject} times {level:.3g}"
            rungs.append(Trial(name, inputs))
        stops = _STRIDES[kind] if self._is_costly else _LEVELS[kind]
        return Ladder(kind, places, rungs, [_LEVELS[kind].index(level) for level in stops])

    def _changed(self, inputs: Sequence[mx.array], changes: Mapping[str, Change]) -> Inputs:
        def changed(x: mx.array, role: Role) -> mx.array:
            if role.kind not in changes or x.dtype == mx.float64:
                return x
            host = on_host(x)
            return mx.array(np.asarray(changes[role.kind](host, role)).astype(host.dtype)).astype(x.dtype)

        with np.errstate(all="ignore"):
            return [changed(x, role) for x, role in zip(inputs, self._roles, strict=True)]


def _tone(x: np.ndarray, _: Role) -> np.ndarray:
    """Along the longest axis, between the example's extremes."""
    if max(x.shape, default=0) < _SHORTEST_TONE:
        return x
    axis = int(np.argmax(x.shape))
    times = np.arange(x.shape[axis]).reshape(-1, *(1,) * (x.ndim - 1 - axis))
    low, high = x.real.min(), x.real.max()
    return np.broadcast_to((high + low) / 2 + (high - low) / 2 * np.sin(2 * np.pi * _TONE * times), x.shape)


def _masking(share: float) -> Change:
    """The first part of the last axis is on, as before padding."""

    def masked(x: np.ndarray, role: Role) -> np.ndarray:
        width = x.shape[-1] if x.ndim else 1
        is_on = np.broadcast_to((np.arange(width) < share * width).reshape(x.shape[-1:]), x.shape)
        if role.kind == "mask":
            return is_on
        return np.where(is_on, 0, x.min() if x.min() < -1000 else -1e9)

    return masked
