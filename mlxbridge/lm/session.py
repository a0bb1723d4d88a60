"""Feeds tokens to a prefill and a decode function, and keeps the cache between calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxbridge.coreml.runner import LastingArray
from mlxbridge.errors import MLXBridgeError
from mlxbridge.lm.cache import is_state
from mlxbridge.runtime import Program

CONTEXT_KEY = "mlxbridge.context"

# From the ids, the position and the cache's arrays to any logits and the new entries, in the cache's order.
Step = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass
class Session:
    """One sequence. `prefill` gives new entries for `chunk` tokens; `decode` for one, after its logits.

    The cache lies in arrays that Core ML reads where they are, so a token costs the host only the copying of
    its own entries.

    Attributes:
        context: The most tokens that it can take in.
        position: How many it has taken in.
    """

    prefill: Step
    decode: Step
    cache: dict[str, np.ndarray]
    chunk: int
    context: int
    position: int = 0

    @classmethod
    def of(cls, program: Program) -> "Session":
        """An empty session, for a program that `mlxbridge convert --context` made."""
        if CONTEXT_KEY not in program.metadata:
            raise MLXBridgeError("this model has no cache to generate with: convert it with --context")
        prefill, decode = program["prefill"], program["decode"]
        parameters = prefill.signature.parameters
        cache = host_cache({name: spec.shape for name, spec in parameters["cache"].items()})
        chunk, context = parameters["input_ids"].shape[1], int(program.metadata[CONTEXT_KEY])
        return cls(prefill.plan.run_on_host, decode.plan.run_on_host, cache, chunk, context)

    def check_room(self, count: int) -> None:
        if not count:
            raise ValueError("the prompt is empty")
        if count > self.context - self.position:
            raise ValueError(
                f"{self.position + count} tokens do not fit the context of {self.context}: "
                "shorten the prompt, or convert with a larger --context"
            )

    def read(self, ids: Sequence[int]) -> mx.array:
        """Take in `ids`, and return the logits of the token that follows them."""
        self.check_room(len(ids))
        self.take_in(ids[:-1])
        logits = self._decode(ids[-1])
        # Minus infinity may rule a token out, but the best logit must be a number. A NaN would be the best.
        if not np.isfinite(logits.max()):
            raise MLXBridgeError(
                f"the model's logits are not finite after {self.position} tokens: convert it with this "
                "text as an --example, or with --precision float32"
            )
        return mx.array(logits)

    def take_in(self, ids: Sequence[int]) -> None:
        """Add `ids` to the cache, without asking what follows them."""
        for start in range(0, len(ids), self.chunk):
            part = ids[start : start + self.chunk]
            # Padding comes after the real tokens, where attention ignores it but a recurrent state would not.
            least = self.chunk if any(map(is_state, self.cache)) else min(2, self.chunk)
            if len(part) >= least and self.position + self.chunk <= self.context:
                self._store(self.prefill(self._inputs(part, self.chunk)), len(part))
            else:
                for token in part:
                    self._decode(token)

    def _decode(self, token: int) -> np.ndarray:
        logits, *new = self.decode(self._inputs([token], 1))
        self._store(new, 1)
        return logits[0, -1]

    def _inputs(self, ids: Sequence[int], length: int) -> list[np.ndarray]:
        padded = np.zeros((1, length), np.int32)
        padded[0, : len(ids)] = ids
        return [padded, np.array([self.position], np.int32), *self.cache.values()]

    def _store(self, new: Sequence[np.ndarray], count: int) -> None:
        for (name, stored), entries in zip(self.cache.items(), new, strict=True):
            if is_state(name):
                stored[...] = entries
            elif count == 1:
                stored[:, :, self.position % stored.shape[2]] = entries[:, :, 0]
            else:
                slots = stored.shape[2]
                kept = np.arange(max(0, count - slots), count)
                stored[:, :, (self.position + kept) % slots] = entries[:, :, kept]
        self.position += count

    def generate(
        self, ids: Sequence[int], sample: Callable[[mx.array], mx.array] | None = None
    ) -> Iterator[int]:
        """The tokens that follow `ids`, until the context is full.

        `sample` picks one from the logits. By default it is the likeliest.
        """
        while True:
            logits = self.read(ids)
            ids = [int(sample(logits) if sample else np.asarray(logits).argmax())]
            yield ids[0]
            if self.position == self.context:
                return


def host_cache(shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    """Zeros in float32, since coremltools passes Core ML no float16 array. Empty ones are no inputs."""
    return {
        name: np.zeros(shape, np.float32).view(LastingArray) for name, shape in shapes.items() if all(shape)
    }
