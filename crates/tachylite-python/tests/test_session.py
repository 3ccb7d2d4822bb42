"""The package, used as onnxruntime is."""

import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest

import tachylite

CASES = Path(__file__).parents[3] / "tests/cases"
ATTENTION = CASES / "dynamic_batch_and_sequence_self_attention"


def model(graph: str) -> bytes:
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {graph}')
    data: bytes = parsed.SerializeToString()
    return data


ADD = model(
    "(float[n, 2] x, float[2] y = {1, 2}) => (float[n, 2] sum, float[n, 2] minus) "
    "{ sum = Add(x, y) minus = Neg(x) }"
)
X = np.array([[10, 20], [30, 40]], np.float32)


def tensor(number: int, kind: str) -> np.typing.NDArray[Any]:
    file = ATTENTION / f"test_data_set_{number}/{kind}_0.pb"
    return onnx.numpy_helper.to_array(onnx.load_tensor(file))


def test_threads_share_a_session_over_mixed_shapes() -> None:
    session = tachylite.InferenceSession(
        ATTENTION / "model.onnx", providers=["CPUExecutionProvider"]
    )

    def check(job: int) -> None:
        (actual,) = session.run(None, {"ids": tensor(job % 3, "input")})
        np.testing.assert_allclose(actual, tensor(job % 3, "output"), 1e-3, 1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(48)))


def test_ports_are_described_as_onnxruntime_describes_them() -> None:
    session = tachylite.InferenceSession(ADD)
    assert session.get_inputs() == [tachylite.NodeArg("x", "tensor(float)", ["n", 2])]
    assert [port.name for port in session.get_outputs()] == ["sum", "minus"]
    assert [port.name for port in session.get_overridable_initializers()] == ["y"]


def test_outputs_are_chosen_by_name_and_may_be_written_to() -> None:
    session = tachylite.InferenceSession(ADD)
    minus, total = session.run(["minus", "sum"], {"x": X})
    total += minus
    assert total.tolist() == [[1, 2], [1, 2]]
    assert session.run(["sum"], {"x": X, "y": [5, 5]})[0].tolist() == [[15, 25], [35, 45]]


@pytest.mark.parametrize("x", [X.T, X.astype(">f4"), X[::-1], X[:0], X.tolist()])
def test_any_layout_is_taken(x: np.typing.ArrayLike) -> None:
    (minus,) = tachylite.InferenceSession(ADD).run(["minus"], {"x": x})
    np.testing.assert_array_equal(minus, -np.asarray(x, np.float32), strict=True)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("bool", np.array(True)),
        ("int64", np.array([2**62 + 1])),
        ("string", np.array(["é", ""], object)),
        ("bfloat16", np.array([1.5], ml_dtypes.bfloat16)),
        ("int4", np.array([-8, 7, -1], ml_dtypes.int4)),
    ],
)
def test_element_types_come_back_as_they_went(name: str, array: np.typing.NDArray[Any]) -> None:
    port = f"{name}{list(array.shape) or ''}"
    session = tachylite.InferenceSession(model(f"({port} x) => ({port} y) {{ y = Identity(x) }}"))
    assert session.get_inputs()[0].type == f"tensor({name})"
    np.testing.assert_array_equal(session.run(None, {"x": array})[0], array, strict=True)


def test_errors_are_exceptions_that_name_their_cause() -> None:
    session = tachylite.InferenceSession(ADD)
    feeds: list[tuple[dict[str, object], str]] = [
        ({}, "missing"),
        ({"x": X, "z": X}, "'z'"),
        ({"x": X.astype(np.float64)}, "f64"),
        ({"x": X.astype(np.complex64)}, "complex64"),
        ({"x": X.ravel()}, r"f32\[4\]"),
    ]
    for feed, cause in feeds:
        with pytest.raises(tachylite.InvalidInput, match=cause):
            session.run(None, feed)
    with pytest.raises(tachylite.InvalidInput, match="product"):
        session.run(["product"], {"x": X})
    with pytest.raises(tachylite.InvalidInput, match="tpu"):
        tachylite.InferenceSession(ADD, targets="tpu")
    with pytest.raises(tachylite.InvalidModel):
        tachylite.InferenceSession(b"<html>")
    with pytest.raises(tachylite.Unsupported, match="Polish"):
        tachylite.InferenceSession(model("(float x) => (float y) { y = Polish(x) }"))
    with pytest.raises(tachylite.Error, match="absent"):
        tachylite.InferenceSession("absent.onnx")


def test_options_reach_the_compiler_and_survive_pickling() -> None:
    options = tachylite.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    original = tachylite.InferenceSession(ADD, options, targets="cpu,ref", pin_operators={"Neg": 1})
    session = pickle.loads(pickle.dumps(original))
    assert session.run(["minus"], {"x": X})[0].tolist() == (-X).tolist()
    assert session.targets == ["cpu", "ref"]
    assert "pinned" in session.plans()[0]
    with pytest.raises(tachylite.InvalidInput):
        session.run(None, {"x": X[:1]})


def test_another_gpus_provider_means_the_best_device() -> None:
    session = tachylite.InferenceSession(
        ADD, providers=["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    assert session.get_providers() == tachylite.get_available_providers()


@pytest.mark.skipif("TACHYLITE_REQUIRE_GPU" not in os.environ, reason="needs a Vulkan device")
def test_buffers_stay_on_the_device_between_sessions() -> None:
    first, second = (
        tachylite.InferenceSession(ADD, targets="gpu", offload_copy=False) for _ in range(2)
    )
    (once,) = first.run(["sum"], {"x": first.upload(X)})
    (twice,) = second.run(["sum"], {"x": once})
    assert (twice.shape, twice.dtype) == ((2, 2), np.float32)
    assert twice.numpy().tolist() == [[12, 24], [32, 44]]


def test_other_threads_go_on_during_a_run() -> None:
    square = model("(float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    session = tachylite.InferenceSession(square, targets="ref")
    feed = {"x": np.ones((600, 600), np.float32)}
    runner = threading.Thread(target=session.run, args=(None, feed))
    runner.start()
    # A run that kept the interpreter would let this thread wake only before and after it.
    wakes = 0
    while runner.is_alive():
        time.sleep(1e-4)
        wakes += 1
    assert wakes > 10
