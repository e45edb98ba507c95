"""ONNX Runtime's exception classes, which applications catch by name."""

from stretto.errors import StrettoError


class Fail(StrettoError):
    """A model is refused, or a run is stopped."""


class InvalidArgument(StrettoError):
    """A feed, a name or an option is wrong."""


class NoSuchFile(StrettoError):
    """The model's file does not exist."""


class InvalidProtobuf(StrettoError):
    """The file is not an ONNX model."""


class NotImplemented(StrettoError):
    """Stretto lacks this feature of ONNX Runtime."""


# Never raised, but imported for ``except`` clauses.
class EngineError(StrettoError): ...


class EPFail(StrettoError): ...


class InvalidGraph(StrettoError): ...


class ModelLoaded(StrettoError): ...


class NoModel(StrettoError): ...


class NotFound(StrettoError): ...


class RuntimeException(StrettoError): ...
