"""Ctrl-C and other signals during calls that would take minutes, or never end; and the log."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from models import ADD, model

import tachylite

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends itself signals")

TARGETS = ["cpu", "ref", *(["gpu"] if "TACHYLITE_REQUIRE_GPU" in os.environ else [])]
ENDLESS = model(
    '(bool go, float x) => (float y) { y = Loop("", go, x) <body = body '
    "(int64 trip, bool going, float a) => (bool still, float b) "
    "{ still = Identity(going) b = Neg(a) }> }"
)


@contextmanager
def signalled(number: signal.Signals = signal.SIGINT) -> Iterator[None]:
    """Sends a signal a moment into the block."""
    timer = threading.Timer(0.3, os.kill, (os.getpid(), number))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def handling(handler: Callable[[], object]) -> Iterator[None]:
    before = signal.signal(signal.SIGINT, lambda *_: handler())
    try:
        with signalled():
            yield
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def default_handler() -> None:
    """A process that was started in the background ignores Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize("targets", TARGETS)
def test_ctrl_c_stops_an_endless_loop(targets: str) -> None:
    session = tachylite.InferenceSession(ENDLESS, targets=targets)
    options = tachylite.RunOptions()
    with pytest.raises(KeyboardInterrupt), signalled():
        session.run(None, {"go": True, "x": 1.0}, options)
    assert session.run(None, {"go": False, "x": 1.0}, options) == [1.0]


@pytest.mark.parametrize(("targets", "threads"), [("cpu", 1), ("cpu", 2), ("ref", 1)])
def test_ctrl_c_stops_one_long_kernel(targets: str, threads: int) -> None:
    attention = model(
        "(float[1, 1, n, 8] x) => (float[1, 1, n, 8] y) { y = Attention(x, x, x) }", 23
    )
    options = tachylite.SessionOptions(intra_op_num_threads=threads)
    session = tachylite.InferenceSession(attention, options, targets=targets)
    small = {"x": np.ones((1, 1, 4, 8), np.float32)}
    session.run(None, small)
    with pytest.raises(KeyboardInterrupt), signalled():
        session.run(None, {"x": np.ones((1, 1, 1 << 20, 8), np.float32)})
    np.testing.assert_allclose(session.run(None, small)[0], small["x"], 1e-6)


def test_a_handler_that_returns_lets_the_run_go_on_and_may_use_the_session() -> None:
    session, options = tachylite.InferenceSession(ENDLESS), tachylite.RunOptions()
    results = []

    def handler() -> None:
        results.append(session.run(None, {"go": False, "x": 2.0}))
        threading.Timer(0.3, setattr, (options, "terminate", True)).start()

    with pytest.raises(tachylite.Cancelled), handling(handler):
        session.run(None, {"go": True, "x": 1.0}, options)
    assert results == [[2.0]]


def test_what_a_handler_raises_is_raised() -> None:
    session = tachylite.InferenceSession(ENDLESS)
    with pytest.raises(SystemExit, match="7"), handling(lambda: sys.exit(7)):
        session.run(None, {"go": True, "x": 1.0})


INTERRUPTED_COMPILE = """
import os, signal, threading, numpy, tachylite
signal.signal(signal.SIGINT, signal.default_int_handler)
session = tachylite.InferenceSession("chain.onnx", targets="cpu")
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    session.run(None, {"v0": numpy.ones((2, 16), "f")})
except KeyboardInterrupt:
    print("plans:", len(session.plans()))
"""


def test_ctrl_c_does_not_wait_for_compiling_but_the_exit_does(tmp_path: Path) -> None:
    steps = " ".join(f"v{step + 1} = Softmax(v{step})" for step in range(8000))
    chain = model(f"(float[n, 16] v0) => (float[n, 16] v8000) {{ {steps} }}")
    (tmp_path / "chain.onnx").write_bytes(chain)
    ended = run_script(INTERRUPTED_COMPILE, "debug", tmp_path)
    assert (ended.returncode, ended.stdout) == (0, "plans: 0\n")
    assert "lowered" in ended.stderr


def run_script(script: str, level: str, folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, "TACHYLITE_LOG": level},
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_environment_sets_the_level_of_the_log(tmp_path: Path) -> None:
    (tmp_path / "add.onnx").write_bytes(ADD)
    script = "import tachylite; tachylite.set_default_logger_severity(3)\n"
    script += "tachylite.InferenceSession('add.onnx').run(None, {'x': [[1, 2]]})"
    log = run_script(script, "debug", tmp_path).stderr
    for step in ("loaded", "plan cache miss", "specialised", "pass simplify", "lowered", "bound"):
        assert step in log
    refused = run_script(script, "loud", tmp_path)
    assert refused.returncode == 1
    assert 'TACHYLITE_LOG is "loud", but must be one of off, error' in refused.stderr
