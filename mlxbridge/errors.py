"""The exceptions that mlxbridge raises, besides ValueError and TypeError for bad arguments."""

import re


class MLXBridgeError(Exception):
    """Base class. The message names the cause and is fit to show to a user."""


class KernelError(MLXBridgeError):
    """A kernel did not compile, or did something that Metal refuses or leaves undefined."""


class ConversionError(MLXBridgeError):
    """A function cannot become a correct Core ML program."""


class PackageError(MLXBridgeError):
    """A saved package is damaged, or holds something that cannot run here."""

    def __init__(self, message: str) -> None:
        # It may quote a damaged file or a runtime's own report, and must stay one line.
        super().__init__(re.sub(r"\s*[\r\n]\s*", " ", message))
