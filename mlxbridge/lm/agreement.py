"""How often a converted language model picks the same next token as MLX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import error_of
from mlxbridge.errors import MLXBridgeError
from mlxbridge.lm.loading import LanguageModel
from mlxbridge.lm.session import CONTEXT_KEY, Session
from mlxbridge.runtime import Function, Program

Logits = Iterator[tuple[mx.array, mx.array]]  # the program's and MLX's, a row per token


@dataclass(frozen=True)
class Agreement:
    """`error` is the largest difference in a logit, as a share of the largest logit."""

    tokens: int
    same: int
    error: float

    @property
    def share(self) -> float:
        return self.same / self.tokens


def top1_agreement(program: Program, model: LanguageModel, ids: Sequence[int]) -> dict[str, Agreement]:
    """By function, with both given the same text rather than their own predictions."""
    if not ids:
        raise ValueError("the text is empty")
    if CONTEXT_KEY in program.metadata:
        return {"decode": _tally(_with_cache(Session.of(program), model, ids))}
    return {name: _tally(_in_windows(function, model, ids)) for name, function in program.functions.items()}


def _in_windows(function: Function, model: LanguageModel, ids: Sequence[int]) -> Logits:
    shapes = [spec.shape or () for spec in function.inputs]
    if len(shapes) != 1 or shapes[0][:-1] != (1,) or len(function.outputs) != 1:
        raise MLXBridgeError(f"the package is not a language model: it maps {function}")
    length = shapes[0][1]
    for start in range(0, len(ids), length):
        window = list(ids[start : start + length])
        padded = np.array([window + [0] * (length - len(window))], np.int32)
        yield function(padded)[0, : len(window)], model(mx.array(padded))[0, : len(window)]


def _with_cache(session: Session, model: LanguageModel, ids: Sequence[int]) -> Logits:
    """The first half goes through prefill, and each later token through decode."""
    ids = ids[: session.context]
    prompt = len(ids) // 2 + 1
    rows = [session.read(ids[:prompt]), *(session.read([token]) for token in ids[prompt:])]
    yield mx.stack(rows), model(mx.array([list(ids)]))[0, prompt - 1 :]


def _tally(pairs: Logits) -> Agreement:
    tokens, same, error = 0, 0, 0.0
    for pair in pairs:
        result, expected = (np.asarray(logits.astype(mx.float32)) for logits in pair)
        if result.shape != expected.shape:
            raise MLXBridgeError(
                f"the package gives {result.shape[-1]} logits, the model {expected.shape[-1]}"
            )
        tokens += len(result)
        same += int(np.sum((result.argmax(-1) == expected.argmax(-1)) & ~np.isnan(result).any(-1)))
        error = max(error, error_of(result, expected))
    return Agreement(tokens, same, error)
