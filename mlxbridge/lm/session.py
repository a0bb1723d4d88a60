"""Feeds tokens to a prefill and a decode function, and keeps the cache between calls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxbridge.errors import MLXBridgeError
from mlxbridge.lm.cache import Cache, is_state
from mlxbridge.runtime import Program

CONTEXT_KEY = "mlxbridge.context"


@dataclass
class Session:
    """One sequence. `prefill` gives new entries for `chunk` tokens; `decode` for one, with its logits."""

    prefill: Callable[..., Cache]
    decode: Callable[..., tuple[mx.array, Cache]]
    cache: Cache
    chunk: int
    context: int
    position: int = 0

    @classmethod
    def of(cls, program: Program) -> "Session":
        if CONTEXT_KEY not in program.metadata:
            raise MLXBridgeError("this model has no cache to generate with: convert it with --context")
        parameters = program["prefill"].signature.parameters
        cache = {name: mx.zeros(spec.shape, spec.dtype) for name, spec in parameters["cache"].items()}
        chunk, context = parameters["input_ids"].shape[1], int(program.metadata[CONTEXT_KEY])
        return cls(program["prefill"], program["decode"], cache, chunk, context)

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
        # Padding comes after the real tokens, where attention ignores it but a recurrent state would not.
        least = self.chunk if any(map(is_state, self.cache)) else 2
        done = 0
        while done < len(ids):
            part = ids[done : min(done + self.chunk, len(ids) - 1)]
            if len(part) >= least and self.position + self.chunk <= self.context:
                new = self.prefill(*self.arguments(part, self.chunk))
            else:
                part = ids[done : done + 1]
                logits, new = self.decode(*self.arguments(part, 1))
            self.store(new, len(part))
            done += len(part)
        # Minus infinity may rule a token out, but the best logit must be a number.
        if mx.isnan(logits).any() or not mx.isfinite(logits.max()):
            raise MLXBridgeError(
                f"the model's logits are not finite after {self.position} tokens: convert it with this "
                "text as an --example, or with --precision float32"
            )
        return logits[0, -1]

    def arguments(self, ids: Sequence[int], length: int) -> tuple[mx.array, mx.array, Cache]:
        padded = mx.array([[*ids, *[0] * (length - len(ids))]], mx.int32)
        return padded, mx.array([self.position], mx.int32), self.cache

    def store(self, new: Cache, count: int) -> None:
        for name, entries in new.items():
            if is_state(name):
                self.cache[name] = entries
            else:
                slots = self.cache[name].shape[2]
                first = max(0, count - slots)
                places = (self.position + mx.arange(first, count)) % slots
                self.cache[name][:, :, places] = entries[:, :, first:count]
        mx.eval(self.cache)
        self.position += count

    def generate(
        self, ids: Sequence[int], sample: Callable[[mx.array], mx.array] = mx.argmax
    ) -> Iterator[int]:
        """The tokens that follow `ids`, until the context is full. `sample` picks one from the logits."""
        while True:
            ids = [int(sample(self.read(ids)))]
            yield ids[0]
            if self.position == self.context:
                return
