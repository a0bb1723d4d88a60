"""Tells whether a transform is tracing an array, which MLX shows only through its errors."""

from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx

from mlxbridge.internals.checks import assumption


def has_values(*arrays: mx.array) -> bool:
    """Evaluate the arrays, unless `mx.compile`, `mx.vmap` or conversion is tracing them."""
    _check_errors()
    return _evaluates(arrays)


def under_transform(arrays: Sequence[mx.array]) -> bool:
    """Whether mx.grad, mx.vmap or mx.compile is tracing any of `arrays`, which only async_eval lets on."""
    _check_errors()
    return not _starts_evaluating(arrays)


def _evaluates(arrays: Sequence[mx.array]) -> bool:
    try:
        mx.eval(*arrays)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        return False
    return True


def _starts_evaluating(arrays: Sequence[mx.array]) -> bool:
    try:
        mx.async_eval([mx.stop_gradient(x, stream=mx.cpu) for x in arrays])
    except ValueError:
        return False
    return True


@assumption("the errors by which it refuses to evaluate a traced array")
def _check_errors() -> bool:
    answers = []

    def ask(question: Callable[[Sequence[mx.array]], bool], x: mx.array) -> mx.array:
        answers.append(question([x]))
        return x

    with mx.stream(mx.cpu):
        mx.vmap(partial(ask, _evaluates))(mx.array([1.0]))
        mx.grad(partial(ask, _starts_evaluating))(mx.array(1.0))
    return answers == [False, False]
