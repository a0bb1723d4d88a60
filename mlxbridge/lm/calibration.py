"""Text to calibrate a language model's palettes on: the user's, and what the model writes itself."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlxbridge.lm.cache import mlx_lm_cache
from mlxbridge.lm.loading import LanguageModel
from mlxbridge.lm.samples import sample_ids
from mlxbridge.runtime import Example

_TEXTS, _LENGTH = 48, 128
# A call holds texts with about this many weights for each token in all, which bounds its memory.
_WEIGHTS_IN_A_CALL = 400_000_000


def calibration_example(model: LanguageModel, texts: Sequence[str]) -> Example:
    """The squared error of its function's result is, while small, twice the Kullback-Leibler divergence."""
    length = min(_LENGTH, model.max_tokens or _LENGTH)
    rows = _windows([model.encode(text) for text in texts], length)
    rows += _sampled(model, _TEXTS - len(rows), length) if len(rows) < _TEXTS else []

    def root_probabilities(input_ids: mx.array) -> mx.array:
        logits = model(input_ids)
        return 2 * mx.exp((logits - mx.logsumexp(logits, axis=-1, keepdims=True)) / 2)

    batch = next((n for n in (8, 4, 2) if n * model.weights <= _WEIGHTS_IN_A_CALL), 1)
    first, *others = ([ids] for ids in mx.array(rows, mx.int32).reshape(-1, batch, length))
    return Example(root_probabilities, first, examples=others)


def _windows(texts: Sequence[list[int]], length: int) -> list[list[int]]:
    """Spread evenly over the texts, if they have more than are needed."""
    found = [ids[end - length : end] for ids in texts for end in range(length, len(ids) + 1, length)]
    count = min(len(found), _TEXTS)
    return [found[i * len(found) // count] for i in range(count)]


def _sampled(model: LanguageModel, count: int, length: int) -> list[list[int]]:
    """Every fourth starts as a document does, and the others with a word. Seeded, so that packages repeat."""
    random = np.random.default_rng(0)
    ids = random.choice(sample_ids(model, 200), (count, 1))
    if isinstance(start := model.config.get("bos_token_id"), int) and start < model.vocabulary:
        ids[::4] = start
    cache = mlx_lm_cache(model.model)
    for _ in range(length - 1):
        logits = np.asarray(model.model(mx.array(ids[:, -1:], mx.int32), cache=cache)[:, -1])
        totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
        draws = random.random((count, 1), np.float32) * totals[:, -1:]
        ids = np.hstack([ids, (totals < draws).sum(1, keepdims=True)])
    return ids.tolist()
