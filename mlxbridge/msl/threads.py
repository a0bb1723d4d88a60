"""Builds that run side by side, and libraries that are loaded once however many threads ask."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache, wraps
from typing import Any, TypeVar

Result = TypeVar("Result")


def once(load: Callable[[], Result]) -> Callable[[], Result]:
    """As `functools.cache`, but a second thread waits for the first one's result."""
    lock, cached = threading.Lock(), cache(load)

    @wraps(load)
    def loaded() -> Result:
        with lock:
            return cached()

    return loaded


def concurrently(first: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
    """The results of the calls, or the first one's error, once all have ended."""
    futures: list[Future[Any]] = [Future() for _ in others]

    def settle(future: Future[Any], call: Callable[[], Any]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    # Not an executor, which takes no work once the main thread has ended.
    for future, call in zip(futures, others, strict=True):
        try:
            threading.Thread(target=settle, args=(future, call)).start()
        except RuntimeError:  # the interpreter is exiting
            settle(future, call)
    try:
        result = first()
    finally:
        wait(futures)
    return [result, *(future.result() for future in futures)]
