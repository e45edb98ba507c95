"""Other inference engines, each in a process of its own so that its threads and libraries disturb no other."""

import importlib.util
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from stretto.cli.display import notify
from stretto.cli.stopwatch import Feed, time_calls
from stretto.errors import OptionError, StrettoError

Runner = Callable[[Feed], Sequence[Any]]

NO_USAGE_REPORTS = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}


class PeerError(StrettoError):
    """Another engine cannot run the model."""


def _onnxruntime(model: str, threads: int, feed: Feed) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def _openvino(model: str, threads: int, feed: Feed) -> Runner:
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in feed.items()})  # It is far slower with open sizes.
    # Without the last hint it computes in bfloat16 where the processor can.
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(network, "CPU", config).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def installed_peers(wanted: Sequence[str]) -> list[str]:
    """Missing ones get a notice, or an error if none remains."""
    names = list(dict.fromkeys(wanted))
    for name in names:
        if name not in PEERS:
            raise OptionError(f"unknown engine {name!r}; --against takes {', '.join(PEERS)}")
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        problem = f"not installed: {', '.join(missing)} (pip install {' '.join(missing)})"
        if missing == names:
            raise OptionError(problem)
        notify("warning", problem)
    return [name for name in names if name not in missing]


class PeerProcess:
    def __init__(self, name: str) -> None:
        self._name = name
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def load(self, model: str, threads: int, feeds: Sequence[Feed]) -> Sequence[Any]:
        """Returns the outputs for the first feed."""
        return self._ask((model, threads, feeds))

    def time_calls(self, seconds: float) -> list[float]:
        return self._ask(seconds)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _ask(self, request: object) -> Any:
        try:
            self._pipe.send(request)
            reply = self._pipe.recv()
        except (EOFError, OSError):
            reply = PeerError("its process ended")
        if isinstance(reply, PeerError):
            raise PeerError(f"{self._name} cannot run the model: {reply}")
        return reply


def _serve(name: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C, and ends this process.
    os.environ.update(NO_USAGE_REPORTS)
    try:
        model, threads, feeds = pipe.recv()
        run = PEERS[name](model, threads, feeds[0])
        pipe.send(run(feeds[0]))
        while True:
            pipe.send(time_calls(run, feeds, pipe.recv()))
    except Exception as error:  # The engines' errors have no other common base.
        with suppress(OSError):
            pipe.send(PeerError(str(error)))
