"""Access to coremltools that is quick and quiet."""

import importlib
import importlib.util
import logging
import sys
import warnings
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any

from mlxbridge.errors import MLXBridgeError

_importing = RLock()


@cache
def schema() -> Any:
    """Core ML's protobuf modules: `Model_pb2`, `MIL_pb2` and `FeatureTypes_pb2`.

    They load under a name of ours, because importing coremltools itself also imports PyTorch and
    every other framework that it finds, which takes seconds.
    """
    home = importlib.util.find_spec("coremltools")
    if home is None or home.origin is None:
        raise MLXBridgeError("coremltools is not installed: run `pip install coremltools`")
    name = f"{__package__}._schema"
    with _importing:
        if name not in sys.modules:
            source = Path(home.origin).parent / "proto" / "__init__.py"
            spec = importlib.util.spec_from_file_location(name, source)
            assert spec is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
        importlib.import_module(f"{name}.Model_pb2")
    return sys.modules[name]


@cache
def import_coremltools() -> Any:
    """The coremltools module, without the warnings about other frameworks that importing it logs."""
    logger = logging.getLogger("coremltools")
    with _importing, warnings.catch_warnings(action="ignore"):
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            return importlib.import_module("coremltools")
        finally:
            logger.setLevel(level)
