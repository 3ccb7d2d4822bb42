"""The package, used as onnxruntime is."""

import multiprocessing
import os
import pickle
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import ADD, X, model

import tachylite
from tachylite import backend
from tachylite._arrays import to_array, to_tensor

CASES = Path(__file__).parents[3] / "tests/cases"
ATTENTION = CASES / "dynamic_batch_and_sequence_self_attention"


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


def test_a_saved_model_brings_its_settings_and_keywords_replace_them(tmp_path: Path) -> None:
    file = tmp_path / "add.tachy"
    tachylite.InferenceSession(ADD, targets="cpu,ref", pin_operators={"Neg": 1}).save(file)
    for source in (file, file.read_bytes()):
        session = tachylite.InferenceSession(source)
        assert session.run(["minus"], {"x": X})[0].tolist() == (-X).tolist()
        assert session.targets == ["cpu", "ref"]
        assert "pinned" in session.plans()[0]
    assert tachylite.InferenceSession(file, targets=["ref", "cpu"]).targets == ["ref", "cpu"]
    with pytest.raises(tachylite.InvalidModel, match="cut short"):
        tachylite.InferenceSession(file.read_bytes()[:-1])


def test_a_lower_precision_rounds_and_keeps_the_types() -> None:
    square = model("(float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    x = np.full((2, 2), 1 + 2.0**-12, np.float32)
    exact, rounded = (
        tachylite.InferenceSession(square, targets="ref", precision=precision).run(None, {"x": x})[
            0
        ]
        for precision in (None, "f16")
    )
    np.testing.assert_allclose(exact, x @ x, 1e-6, strict=True)
    np.testing.assert_array_equal(rounded, np.full_like(x, 2), strict=True)


def test_a_calibration_survives_pickling() -> None:
    random = np.random.default_rng(0)
    x, w = random.standard_normal((2, 64, 64), np.float32)
    dense = onnx.load_from_string(
        model("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }")
    )
    dense.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    dense.graph.node[0].name = "dense"

    def product(**settings: Any) -> Any:  # noqa: ANN401
        session = tachylite.InferenceSession(dense.SerializeToString(), targets="cpu", **settings)
        (y,) = session.run(None, {"x": x})
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(session)).run(None, {"x": x})[0], y)
        return y

    calibrated = product(precision="int8", calibration=[{"x": x}])
    assert np.linalg.norm(calibrated - x @ w) < 0.03 * np.linalg.norm(x @ w)
    assert not np.array_equal(calibrated, product(precision="int8"))
    np.testing.assert_array_equal(product(precision="int8", keep_precision=["dense"]), product())
    with pytest.raises(tachylite.InvalidInput, match="int8"):
        product(calibration=[{"x": x}])


def test_arrays_are_not_copied_on_their_way_in_or_out() -> None:
    session = tachylite.InferenceSession(ADD, targets="cpu")
    x = np.ones((1 << 18, 2), np.float32)
    tracemalloc.start()
    (minus,) = session.run(["minus"], {"x": x})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    # The engine's memory for results comes back to it, and a copy's would not.
    address = minus.ctypes.data
    del minus
    assert address in [array.ctypes.data for array in session.run(None, {"x": x})]

    tensor = to_tensor(x)
    x[0, 0] = 7
    assert to_array(tensor.download())[0, 0] == 7


@pytest.mark.parametrize("targets", ["cpu", "ref"])
def test_outputs_share_memory_with_nothing(targets: str) -> None:
    echo = model(
        "(float[2] x) => (float[2] same, float[2] weight, float[2] minus, float[2] again) "
        "<float[2] w = {1, 2}> "
        "{ same = Identity(x) weight = Identity(w) minus = Neg(x) again = Identity(minus) }"
    )
    session = tachylite.InferenceSession(echo, targets=targets)
    x = np.array([3, 4], np.float32)
    runs = [session.run(None, {"x": x}) for _ in range(2)]
    del session
    for outputs in runs:
        for output, expected in zip(outputs, [[3, 4], [1, 2], [-3, -4], [-3, -4]], strict=True):
            assert output.tolist() == expected
            output[:] = 0
    assert x.tolist() == [3, 4]


def test_a_plan_does_not_follow_an_array_that_it_was_compiled_for() -> None:
    total = model("(float[2, 2] x, int64[1] axes) => (float[n, m] y) { y = ReduceSum(x, axes) }")
    session = tachylite.InferenceSession(total)
    axes = np.array([0])
    assert session.run(None, {"x": X, "axes": axes})[0].tolist() == [[40, 60]]
    axes[0] = 1
    assert session.run(None, {"x": X, "axes": axes})[0].tolist() == [[30], [70]]


def test_an_endless_loop_is_terminated() -> None:
    endless = model(
        '(bool go, float x) => (float y) { y = Loop("", go, x) <body = body '
        "(int64 trip, bool going, float a) => (bool still, float b) "
        "{ still = Identity(going) b = Neg(a) }> }"
    )
    session, options = tachylite.InferenceSession(endless), tachylite.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(tachylite.Cancelled):
        session.run(None, {"go": True, "x": 1.0}, options)
    options.terminate = False
    assert session.run(None, {"go": False, "x": 1.0}, options) == [1.0]


def test_another_gpus_provider_means_the_best_device_and_warns_if_there_is_none(
    capfd: pytest.CaptureFixture[str],
) -> None:
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    session = tachylite.InferenceSession(ADD, providers=providers)
    assert session.get_providers() == tachylite.get_available_providers()
    assert tachylite.get_device() == ("CPU" if session.targets == ["cpu"] else "GPU")
    assert ("no GPU" in capfd.readouterr().err) == (session.targets == ["cpu"])


def test_the_engines_warnings_are_shown_unless_they_are_turned_off(
    capfd: pytest.CaptureFixture[str],
) -> None:
    negation = model("(float[a, b, c] x) => (float[a, b, c] y) { y = Neg(x) }")
    for severity in (3, 2):
        tachylite.set_default_logger_severity(severity)
        session = tachylite.InferenceSession(negation, targets="ref")
        for shape in np.ndindex(3, 3, 3):
            session.run(None, {"x": np.ones(shape, np.float32)})
        assert ("keeps being recompiled" in capfd.readouterr().err) == (severity == 2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_can_use_its_parents_session() -> None:
    square = model("(float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    options = tachylite.SessionOptions(intra_op_num_threads=2)
    session = tachylite.InferenceSession(square, options, targets="cpu")

    def check() -> None:
        (y,) = session.run(None, {"x": np.ones((256, 256), np.float32)})
        assert (y == 256).all()

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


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


@pytest.mark.skipif("TACHYLITE_REQUIRE_GPU" not in os.environ, reason="needs a Vulkan device")
def test_the_backend_runs_on_vulkan_which_the_standard_runner_never_asks_for() -> None:
    negate = onnx.load_from_string(model("(float[2, 2] x) => (float[2, 2] y) { y = Neg(x) }"))
    (negated,) = backend.run_model(negate, X, "VULKAN")
    assert negated.tolist() == (-X).tolist()
    with pytest.raises(ValueError, match="CUDA"):
        backend.prepare(negate, "CUDA")
