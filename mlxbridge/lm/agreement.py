"""How close a converted language model's predictions are to MLX's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import error_of
from mlxbridge.errors import MLXBridgeError
from mlxbridge.lm.loading import LanguageModel
from mlxbridge.lm.positions import positions_by_token
from mlxbridge.lm.session import CONTEXT_KEY, Session
from mlxbridge.runtime import Function, Program

# In a program's metadata: the divergence that its compression was measured to cause.
DIVERGENCE_KEY = "mlxbridge.divergence"

Logits = Iterator[tuple[mx.array, mx.array]]  # the program's and MLX's, a row per token


@dataclass(frozen=True)
class Agreement:
    """Attributes:

    same: Of the `tokens`, those after which both find the same one likeliest.
    error: The largest difference in a logit, as a share of the largest logit.
    divergence: The mean Kullback-Leibler divergence from MLX's probabilities, in nats.
    """

    tokens: int
    same: int
    error: float
    divergence: float

    @property
    def share(self) -> float:
        return self.same / self.tokens


def top1_agreement(program: Program, model: LanguageModel, ids: Sequence[int]) -> dict[str, Agreement]:
    """By function, with both given the same text rather than their own predictions."""
    if not ids:
        raise ValueError("the text is empty")
    if CONTEXT_KEY in program.metadata:
        with positions_by_token(model.model):
            return {"decode": _tally(_with_cache(Session.of(program), model, ids))}
    return {name: _tally(_in_windows(function, model, ids)) for name, function in program.functions.items()}


def _in_windows(function: Function, model: LanguageModel, ids: Sequence[int]) -> Logits:
    shapes = [spec.shape or () for spec in function.inputs]
    if len(shapes) != 1 or shapes[0][:-1] != (1,) or len(function.outputs) != 1:
        raise MLXBridgeError(f"the package is not a language model: it maps {function}")
    extent = dict(function.inputs[0].extents).get(1)
    length = extent.most if extent else shapes[0][1] or len(ids)
    for start in range(0, len(ids), length):
        window = list(ids[start : start + length])
        size = next(n for n in extent.sizes if n >= len(window)) if extent else length
        padded = np.array([window + [0] * (size - len(window))], np.int32)
        yield function(padded)[0, : len(window)], model(mx.array(padded))[0, : len(window)]


def _with_cache(session: Session, model: LanguageModel, ids: Sequence[int]) -> Logits:
    """The first half goes through prefill, and each later token through decode."""
    ids = ids[: session.context]
    prompt = len(ids) // 2 + 1
    rows = [session.read(ids[:prompt]), *(session.read([token]) for token in ids[prompt:])]
    yield mx.stack(rows), model(mx.array([list(ids)]))[0, prompt - 1 :]


def _tally(pairs: Logits) -> Agreement:
    tokens, same, error, divergence = 0, 0, 0.0, 0.0
    for pair in pairs:
        result, expected = (np.asarray(logits.astype(mx.float32)) for logits in pair)
        if result.shape != expected.shape:
            raise MLXBridgeError(
                f"the package gives {result.shape[-1]} logits, the model {expected.shape[-1]}"
            )
        tokens += len(result)
        same += int(np.sum((result.argmax(-1) == expected.argmax(-1)) & ~np.isnan(result).any(-1)))
        error = max(error, error_of(result, expected))
        divergence += sum(map(_divergence, result, expected))
    return Agreement(tokens, same, error, divergence / tokens)


def _divergence(result: np.ndarray, expected: np.ndarray) -> float:
    from scipy.special import rel_entr, softmax

    with np.errstate(invalid="ignore"):
        found = rel_entr(softmax(expected.astype(np.float64)), softmax(result.astype(np.float64))).sum()
    return float(np.nan_to_num(found, nan=np.inf, posinf=np.inf))
