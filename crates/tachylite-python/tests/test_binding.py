"""`OrtValue` and I/O binding. A test that takes `engine` also runs on onnxruntime."""

import gc
import itertools
import os

import ml_dtypes
import numpy as np
import pytest
from models import ADD, X, model

import tachylite

needs_gpu = pytest.mark.skipif("TACHYLITE_REQUIRE_GPU" not in os.environ, reason="needs a GPU")


def pointer_to(array):
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def test_a_value_shares_its_arrays_memory(engine):
    x = X.copy()
    value = engine.OrtValue.ortvalue_from_numpy(x)
    assert (value.data_type(), value.element_type(), value.shape()) == ("tensor(float)", 1, [2, 2])
    assert (value.device_name(), value.tensor_size_in_bytes()) == ("cpu", 16)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    assert value.data_ptr() == x.ctypes.data == np.asarray(value).ctypes.data
    assert value.data_ptr() == np.from_dlpack(value).ctypes.data
    value.update_inplace(X.T)
    assert x.tolist() == X.T.tolist()
    with pytest.raises(RuntimeError):
        value.update_inplace(X[0])
    session = engine.InferenceSession(ADD)
    assert session.run(["minus"], {"x": value})[0].tolist() == (-x).tolist()
    (once,) = session.run_with_ort_values(["sum"], {"x": value})
    (twice,) = session.run_with_ort_values(["sum"], {"x": once})
    assert twice.numpy().tolist() == [[12, 34], [22, 44]]


@pytest.mark.parametrize("as_capsule", [False, True])
def test_a_tensor_from_dlpack_is_shared_writable_and_kept_alive(engine, as_capsule):
    x = X.copy()
    value = engine.OrtValue.from_dlpack(x.__dlpack__() if as_capsule else x)
    value = engine.OrtValue(value._ortvalue)
    value.update_inplace(-X)
    assert x.tolist() == (-X).tolist()
    del x
    gc.collect()
    assert value.numpy().tolist() == (-X).tolist()
    with pytest.raises(RuntimeError):
        engine.OrtValue.from_dlpack(X.T)


def test_bfloat16_goes_through_dlpack_to_onnxruntime_and_back(engine):
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    ours = tachylite.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, 16)
    theirs = engine.OrtValue.from_dlpack(ours)
    assert (theirs.data_type(), theirs.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)
    assert tachylite.OrtValue.from_dlpack(theirs).numpy().tolist() == X.tolist()


def test_pointers_are_read_and_written_by_each_run(engine):
    session = engine.InferenceSession(ADD)
    x, total, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", *pointer_to(x))
    binding.bind_output("minus")
    binding.bind_output("sum", "cpu", 0, 1, [2, 2], total.ctypes.data)
    assert not binding.get_outputs()[0].has_value()
    for _ in range(2):
        x += 1
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert total.tolist() == (x + np.array([1, 2])).tolist()
    copies = binding.copy_outputs_to_cpu()
    assert [copy.tolist() for copy in copies] == [(-x).tolist(), total.tolist()]
    assert binding.get_outputs()[1].data_ptr() == total.ctypes.data != copies[1].ctypes.data

    binding.clear_binding_outputs()
    binding.bind_input("x", "cpu", 0, np.float32, [0, 2], 0)
    binding.bind_output("sum")
    session.run_with_iobinding(binding)
    assert [value.shape() for value in binding.get_outputs()] == [[0, 2]]


def test_outputs_may_overwrite_the_inputs_that_other_outputs_need():
    swap = model(
        "(float[2] a, float[2] b) => (float[2] c, float[2] d) { c = Identity(b) d = Neg(a) }"
    )
    session, (a, b) = tachylite.InferenceSession(swap), X.copy()
    binding = session.io_binding()
    for source, result, array in (("a", "c", a), ("b", "d", b)):
        binding.bind_input(source, *pointer_to(array))
        binding.bind_output(result, *pointer_to(array))
    session.run_with_iobinding(binding)
    assert [a.tolist(), b.tolist()] == [[30, 40], [-10, -20]]


@pytest.mark.parametrize("padding", [[0], [0, 1]], ids=["alone", "ragged"])
def test_a_kv_cache_may_share_its_past_and_its_present(padding):
    import onnxruntime

    attention = model(
        "(float[b, s, 32] x, float[b, 2, p, 16] k, float[b, 2, p, 16] v, "
        "int32[b] last, int32 total) "
        "=> (float[b, s, 32] y, float[b, 2, t, 16] keys, float[b, 2, t, 16] values) "
        "{ y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2> "
        "(x, x, x, k, v, last, total) }",
        more=', "com.microsoft": 1',
    )
    batch, capacity = len(padding), 50

    def decode(session, engine):
        cache, results = np.full((2, batch, 2, capacity, 16), 7, np.float32), []
        binding = session.io_binding()
        binding.bind_output("y")
        for past, present, array in (("k", "keys", cache[0]), ("v", "values", cache[1])):
            value = engine.OrtValue.ortvalue_from_numpy(array)
            binding.bind_ortvalue_input(past, value)
            binding.bind_ortvalue_output(present, value)
        tokens = np.random.default_rng(0).standard_normal((batch, 6, 32), np.float32)
        for start, total in itertools.pairwise([0, 3, 4, 5, 6]):
            binding.bind_output("y")
            binding.bind_cpu_input("x", tokens[:, start:total].copy())
            binding.bind_cpu_input("last", total - 1 - np.array(padding, np.int32))
            binding.bind_cpu_input("total", np.array(total, np.int32))
            session.run_with_iobinding(binding)
            results.append(binding.copy_outputs_to_cpu()[0][:, :2])
        return *results, cache[..., :5, :], cache[..., 6:, :]

    session = tachylite.InferenceSession(attention)
    wanted = decode(onnxruntime.InferenceSession(attention), onnxruntime)
    for ours, theirs in zip(decode(session, tachylite), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("wrong", [np.zeros((1, 2), np.float32), np.zeros((2, 2), np.int32)])
def test_a_binding_that_does_not_fit_is_an_error_and_writes_nothing(engine, wrong):
    session = engine.InferenceSession(ADD)
    binding = session.io_binding()
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("absent", X)
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    with pytest.raises(ValueError):
        binding.bind_output("sum", buffer_ptr=wrong.ctypes.data)
    with pytest.raises(RuntimeError):
        binding.bind_output("sum", "cpu", 0, np.float32, [2, 2], 0)
    binding.bind_output("sum", *pointer_to(wrong))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    with pytest.raises(ValueError):
        engine.InferenceSession(ADD).run_with_iobinding(binding)
    assert not wrong.any()


def test_another_apis_pointer_is_refused():
    binding = tachylite.InferenceSession(ADD).io_binding()
    for bind, name in ((binding.bind_input, "x"), (binding.bind_output, "sum")):
        with pytest.raises(tachylite.InvalidInput, match="Vulkan cannot use the cuda pointer"):
            bind(name, "cuda", 0, np.float32, [2, 2], 0x7F00_0000_0000)


@needs_gpu
def test_values_stay_on_the_gpu_between_sessions(monkeypatch):
    on_cpu = tachylite.InferenceSession(ADD, targets="cpu")
    monkeypatch.setenv("TACHYLITE_TARGETS", "gpu,cpu")
    first, second = (tachylite.InferenceSession(ADD, None, ["CUDAExecutionProvider"]) for _ in "12")
    assert first.get_provider_options()["VulkanExecutionProvider"] == {"device_id": "0"}
    x = tachylite.OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    binding = first.io_binding()
    binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("sum", "cuda")
    binding.bind_output("minus", "cpu")
    x.update_inplace(X * 2)
    first.run_with_iobinding(binding)
    once, minus = binding.get_outputs()
    assert (once.device_name(), minus.device_name()) == ("cuda", "cpu")
    assert binding.copy_outputs_to_cpu()[0].tolist() == [[21, 42], [61, 82]]

    binding = second.io_binding()
    binding.bind_ortvalue_input("x", once)
    binding.bind_output("sum", "cuda", 0, np.float32, [2, 2], once.data_ptr())
    for _ in range(2):
        second.run_with_iobinding(binding)
    assert once.__dlpack_device__() == (7, 0)
    assert on_cpu.run(["minus"], {"x": once})[0].tolist() == [[-23, -46], [-63, -86]]
    tachylite.copy_tensors([once, minus], [minus, x])
    assert x.numpy().tolist() == once.numpy().tolist()
