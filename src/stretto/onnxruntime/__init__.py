"""ONNX Runtime's Python interface, run by Stretto: ``import stretto.onnxruntime as ort``."""

from typing import Any, NoReturn

from stretto.onnxruntime.binding import IOBinding
from stretto.onnxruntime.installation import VERSION, install
from stretto.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from stretto.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from stretto.onnxruntime.session import InferenceSession
from stretto.onnxruntime.values import ModelMetadata, NodeArg, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
__version__ = VERSION


def get_version_string() -> str:
    return VERSION


def _accept(*_: Any, **__: Any) -> None:
    """Stretto has no telemetry, no log and no libraries to preload."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _accept
set_default_logger_severity = set_default_logger_verbosity = _accept


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"{name!r} is not in the part of onnxruntime that stretto.onnxruntime provides")
