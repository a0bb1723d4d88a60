"""Warnings that point at the caller."""

import sys
import warnings

from mlxbridge.msl.replay import forbid_replay


def warn(message: str) -> None:
    """Warn from the user's own line, however many of our functions lie between."""
    forbid_replay()
    level = 2
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mlxbridge."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
