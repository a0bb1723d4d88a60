"""The exceptions that mlxbridge raises, besides ValueError and TypeError for bad arguments."""


class MLXBridgeError(Exception):
    """Base class. The message names the cause and is fit to show to a user."""


class KernelError(MLXBridgeError):
    """A kernel did not compile, or did something that Metal refuses or leaves undefined."""


class ConversionError(MLXBridgeError):
    """A function cannot become a correct Core ML program."""
