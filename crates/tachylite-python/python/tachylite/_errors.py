"""Tachylite's exceptions, and onnxruntime's.

A failure is of a class that belongs to both families. onnxruntime raises several classes for what
is one kind of failure here, and that kind's class then derives from all of them.
"""


class Error(RuntimeError):
    """Any failure of Tachylite."""


class Fail(Error):
    """onnxruntime's class for a failure that has no other."""


class RuntimeException(Error):
    """onnxruntime's class for an exception inside a kernel."""


class InvalidGraph(Fail):
    """onnxruntime's class for a model that breaks ONNX's rules, or has an unknown operator."""


class EPFail(Fail):
    """onnxruntime's class for a failure of a provider."""


class InvalidModel(InvalidGraph):
    """The model is malformed."""


class Unsupported(InvalidGraph):
    """The model needs what a target lacks."""


class InvalidInput(Fail, RuntimeException):
    """An input or option does not fit."""


class DeviceError(EPFail):
    """A device is missing or has failed."""


class Cancelled(Fail):
    """The run was terminated."""


class InvalidArgument(InvalidInput):
    """onnxruntime's name for `InvalidInput`."""


class InvalidValue(InvalidArgument, ValueError):
    """A mistake that onnxruntime finds in Python, such as a missing input."""


class InvalidProtobuf(InvalidModel):
    """The model is malformed in a way that shows when it is read."""


class NotImplemented(Unsupported):
    """onnxruntime's name for `Unsupported`."""


class NoSuchFile(Fail):
    """The model's file cannot be read."""


class ModelLoadCanceled(Cancelled):
    """The options of a new session had their cancellation flag set."""


# Programs may name these in an `except`, but nothing raises them.
class DeviceReset(Error): ...


class EngineError(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...
