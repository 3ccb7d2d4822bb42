"""onnxruntime's API. A test that takes `engine` also runs on onnxruntime, which so checks it."""

import copy
import enum
import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from models import ADD, X, model

import tachylite

ML = ', "ai.onnx.ml": 3'

OMITTED = {
    # Not API, but visible in the module.
    "contextlib",
    "import_capi_exception",
    "onnxruntime_validation",
    # The stand-in has these.
    "cuda_version",
    "package_name",
    "version",
    # Adapters, and the sparse inputs and vectors that only training uses.
    "AdapterFormat",
    "LoraAdapter",
    "add_active_adapter",
    "OrtSparseFormat",
    "as_sparse_tensor",
    "ort_value_from_sparse_tensor",
    "run_with_ortvaluevector",
    # Providers as plug-ins: their libraries, streams, partitions and precompiled models.
    "register_execution_provider_library",
    "unregister_execution_provider_library",
    "OrtSyncStream",
    "create_sync_stream",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "get_provider_graph_assignment_info",
    "ModelCompiler",
    "OrtCompileApiFlags",
    "OrtExternalInitializerInfo",
    "OrtEpContextData",
    "OrtEpContextDataBuffer",
    "set_ep_context_data_read_func",
    "clear_ep_context_data_read_func",
    "ModelPackage",
    "ModelPackageComponentContext",
    "ModelPackageContext",
    "ModelPackageOptions",
    "ModelPackageWriteMode",
    "set_default_logger_callback",
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def samples(engine):
    session = engine.InferenceSession(ADD)
    device = engine.get_ep_devices()[0]
    return [
        *(engine, session, session.io_binding(), session.get_modelmeta(), session.get_inputs()[0]),
        *(engine.SessionOptions(), engine.RunOptions(), engine.OrtValue.ortvalue_from_numpy(X)),
        *(engine.OrtDevice.make("cpu", 0), engine.OrtArenaCfg(0, -1, -1, -1)),
        *(device, device.device, session.get_input_memory_infos()[0]),
    ]


def test_every_public_name_is_here_or_deliberately_omitted():
    pairs = zip(samples(onnxruntime), samples(tachylite), strict=True)
    missing = set().union(*(public(theirs) - public(ours) for theirs, ours in pairs))
    # Other tests may have imported these.
    assert missing - {"quantization", "tools", "transformers"} == OMITTED


def test_enums_exceptions_and_defaults_are_onnxruntimes():
    for name in public(tachylite) & public(onnxruntime):
        if isinstance(ours := getattr(tachylite, name), enum.EnumType):
            members = getattr(onnxruntime, name).__members__.items()
            assert ours.__members__ == {key: int(value) for key, value in members}
    for name, theirs in vars(onnxruntime.capi.onnxruntime_pybind11_state).items():
        if isinstance(theirs, type) and issubclass(theirs, Exception):
            assert issubclass(getattr(tachylite.capi._pybind_state, name), tachylite.Error)
    for kind in ("SessionOptions", "RunOptions"):
        theirs, ours = getattr(onnxruntime, kind)(), getattr(tachylite, kind)()
        for name in public(theirs):
            if not callable(value := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(value, "value", value), name


def run(engine, graph, **feed):
    return engine.InferenceSession(model(graph, more=ML)).run(None, feed)


def terminated(engine):
    options = engine.RunOptions()
    options.terminate = True
    engine.InferenceSession(ADD).run(None, {"x": X}, options)


def cancelled(engine):
    options = engine.SessionOptions()
    options.set_load_cancellation_flag(True)
    engine.InferenceSession(ADD, options)


GATHER = "(float[n] x, int64[m] k) => (float[m] y) { y = Gather(x, k) }"
SUM = "(float[n] x, float[m] k) => (float[n] y) { y = Add(x, k) }"
RESHAPE = "(float[n] x, int64[1] k) => (float[m] y) { y = Reshape(x, k) }"


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("NoSuchFile", lambda it: it.InferenceSession("absent.onnx")),
        ("InvalidProtobuf", lambda it: it.InferenceSession(b"<html>")),
        ("InvalidGraph", lambda it: run(it, "(float x) => (float y) { y = Polish(x) }")),
        ("TypeError", lambda it: it.InferenceSession(3)),
        ("ValueError", lambda it: it.InferenceSession(ADD).run(None, {"z": X})),
        ("InvalidArgument", lambda it: it.InferenceSession(ADD).run(None, {"x": X, "z": X})),
        ("InvalidArgument", lambda it: it.InferenceSession(ADD).run(["z"], {"x": X})),
        ("InvalidArgument", lambda it: it.InferenceSession(ADD).run(None, {"x": X[0]})),
        ("InvalidArgument", lambda it: it.InferenceSession(ADD).run(None, {"x": X.astype("d")})),
        ("RuntimeError", lambda it: it.InferenceSession(ADD).run(None, {"x": X.astype("F")})),
        ("InvalidArgument", lambda it: run(it, GATHER, x=[1], k=[5])),
        ("Fail", lambda it: run(it, SUM, x=[1, 2], k=[1, 2, 3])),
        ("Fail", lambda it: run(it, RESHAPE, x=[1, 2], k=[3])),
        ("Fail", lambda it: run(it, SUM, x=None, k=[1])),
        ("Fail", terminated),
        ("ModelLoadCanceled", cancelled),
        ("RuntimeError", lambda it: it.SessionOptions().get_session_config_entry("absent")),
        ("RuntimeError", lambda it: it.RunOptions().get_run_config_entry("absent")),
    ],
)
def test_a_mistake_raises_onnxruntimes_class(engine, name, mistake):
    classes = __builtins__ | vars(engine.capi.onnxruntime_pybind11_state)
    with pytest.raises(classes[name]) as caught:
        mistake(engine)
    assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type


VECTORIZER = (
    "(map(string, float) x) => (float[1, 2] y) "
    '{ y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x) }'
)
ZIP = "(float[n, 2] x) => (seq(map({}, float)) y) {{ y = ai.onnx.ml.ZipMap <{}> (x) }}"
TEXTS = "(string[n] x) => (string[n] y) { y = Identity(x) }"


@pytest.mark.parametrize(
    ("graph", "x"),
    [
        ("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }", [X[0].astype("d"), X[1]]),
        ("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }", np.broadcast_to(X[0], (3, 2))),
        ("(int64[n] x) => (int64[n] y) { y = Neg(x) }", np.array([1, 2], np.longlong)),
        ("(int64[n] x) => (int64[n] y) { y = Neg(x) }", [1.5, 2]),
        ("(int64 x) => (int64 y) { y = Neg(x) }", np.array(3)),
        ("(int64 x) => (int64 y) { y = Neg(x) }", np.array([3])),
        ("(bool[n] x) => (bool[n] y) { y = Not(x) }", np.zeros(0, bool)),
        (TEXTS, np.array(["é", "long"])),
        (TEXTS, np.array([1, 2.5, None, "a"], object)),
        (TEXTS, ["a", 1]),
        ("(seq(float[2]) x) => (seq(float[2]) y) { y = Identity(x) }", list(X)),
        ("(seq(float[2]) x) => (seq(float[2]) y) { y = Identity(x) }", []),
        ("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }", None),
        (VECTORIZER, {"b": 2.5, "a": 1, "c": 3}),
        (ZIP.format("int64", "classlabels_int64s = [7, 3]"), X / 3),
        (ZIP.format("string", 'classlabels_strings = ["b", "a"]'), X / 3),
    ],
)
def test_values_and_their_ports_are_converted_as_onnxruntime_does(graph, x):
    def described(engine):
        session = engine.InferenceSession(model(graph, more=ML))
        (y,) = session.run(None, {"x": x})
        y = (y.dtype, y.shape, y.tolist()) if isinstance(y, np.ndarray) else repr(y)
        return y, str(session.get_inputs()[0]), session.get_outputs()[0].type

    assert described(tachylite) == described(onnxruntime)


def test_metadata_and_inferred_shapes(engine):
    proto = onnx.load_from_string(model("(float[n, 3] x) => (float[] y) { y = Transpose(x) }"))
    proto.producer_name, proto.domain, proto.doc_string = "maker", "org.example", "é"
    proto.graph.doc_string = "turns"
    onnx.helper.set_model_props(proto, {"labels": "a\nb"})
    session = engine.InferenceSession(proto.SerializeToString())
    metadata = session.get_modelmeta()
    assert {name: getattr(metadata, name) for name in public(metadata)} == {
        "producer_name": "maker",
        "domain": "org.example",
        "version": 2**63 - 1,
        "description": "é",
        "graph_name": "graph",
        "graph_description": "turns",
        "custom_metadata_map": {"labels": "a\nb"},
    }
    assert session.get_outputs()[0].shape == [3, "n"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "arguments",
    [
        ([("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})],),
        (["CPUExecutionProvider"], [{}]),
        ("CPUExecutionProvider",),
        (["nonsense"],),
        (["CUDAExecutionProvider", "CPUExecutionProvider"], [{"device_id": 0}]),
        ([("CUDAExecutionProvider", {"device_id": -1})],),
        ([("CPUExecutionProvider", None)],),
        ([None],),
    ],
)
def test_providers_and_options_that_only_tune_are_taken(engine, tmp_path, arguments):
    (path := tmp_path / "add.onnx").write_bytes(ADD)
    options = engine.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = -1, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_name("absent", 2)
    session = engine.InferenceSession(path, options, *arguments, disabled_optimizers=["A"], more=1)
    session.disable_fallback()
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert (session._model_path, session._providers) == (str(path), ["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == [2, 2]
    kept = session.get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert session.run(["minus", "minus"], {"x": X})[1].tolist() == (-X).tolist()


def test_the_options_may_choose_the_providers(engine):
    cpu = engine.get_ep_devices()[-1:]
    for choose in (
        lambda it: it.add_provider_for_devices(cpu, {}),
        lambda it: it.set_provider_selection_policy(
            engine.OrtExecutionProviderDevicePolicy.PREFER_CPU
        ),
        lambda it: it.set_provider_selection_policy_delegate(lambda *_: cpu),
    ):
        options = engine.SessionOptions()
        assert not options.has_providers()
        choose(options)
        assert options.has_providers()
        assert engine.InferenceSession(ADD, options).get_providers() == ["CPUExecutionProvider"]


def test_set_providers_moves_a_session_but_not_its_copies():
    session = tachylite.InferenceSession(ADD, targets="ref")
    twin = copy.copy(session)
    session.set_providers(["CPUExecutionProvider"])
    assert (session.targets, twin.targets) == (["cpu"], ["ref"])
    assert copy.deepcopy(session).targets == ["cpu"]
    assert session.run(["minus"], {"x": X})[0].tolist() == (-X).tolist()


class Labelled(tachylite.InferenceSession):
    def __init__(self, source):
        super().__init__(source)
        self.targets = self._session = self._inputs = self._providers = "mine"


def test_a_subclass_has_its_own_attributes_and_keeps_them_in_a_pickle():
    session = pickle.loads(pickle.dumps(Labelled(ADD)))
    assert session.targets == session._session == "mine"
    assert session.run(["minus"], {"x": X})[0].tolist() == (-X).tolist()


def test_a_seed_makes_a_series_of_draws_repeatable(engine):
    def draws(seed):
        engine.set_seed(seed)
        noise = model("(float[2, 2] x) => (float[2, 2] y) { y = RandomNormalLike(x) }")
        session = engine.InferenceSession(noise)
        return [session.run(None, {"x": X})[0].tolist() for _ in range(2)]

    first, second = draws(7)
    assert first != second
    assert draws(7) == [first, second] != draws(8)


def test_run_async_calls_back_with_outputs_or_an_error(engine):
    options = engine.SessionOptions()
    options.intra_op_num_threads = 2
    session, calls = engine.InferenceSession(ADD, options), queue.Queue()
    session.run_async(["minus"], {"x": X}, lambda *given: calls.put(given), "mine")
    (minus,), mine, error = calls.get(timeout=60)
    assert (minus.tolist(), mine, error) == ((-X).tolist(), "mine", "")
    session.run_async(None, {"x": X[0]}, lambda *given: calls.put(given), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == []
    assert "x" in error


def test_a_profile_is_a_chrome_trace(engine, tmp_path):
    proto = onnx.load_from_string(model("(float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"))
    proto.graph.node[0].name = "square"
    options = engine.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = engine.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    for _ in range(2):
        session.run(None, {"x": X})
    assert session.get_profiling_start_time_ns() > 0
    events = json.loads(Path(session.end_profiling()).read_text())
    assert all(event["ph"] == "X" and event["ts"] >= 0 <= event["dur"] for event in events)
    assert [event["name"] for event in events].count("model_run") == 2
    nodes = {(it["name"], it["args"]["op_name"]) for it in events if it["cat"] == "Node"}
    assert nodes == {("square_kernel_time", "MatMul")}
    assert engine.InferenceSession(ADD).end_profiling() == ""


def with_external_weights(folder):
    proto = onnx.load_from_string(model("(float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }"))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    path = folder / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


@pytest.mark.parametrize("way", ["initializer", "external", "file"])
def test_weights_come_from_the_options(engine, tmp_path, way):
    path, weights = with_external_weights(tmp_path), X * 2
    options, value = engine.SessionOptions(), engine.OrtValue.ortvalue_from_numpy(weights)
    data = weights.tobytes()
    if way == "initializer":
        options.add_initializer("w", value)
    elif way == "external":
        options.add_external_initializers(["w"], [value])
    else:
        options.add_external_initializers_from_files_in_memory(["weights"], [data], [len(data)])
    if way != "initializer":
        path.with_name("weights").unlink()
    session = engine.InferenceSession(path, options)
    if engine is tachylite:
        session = pickle.loads(pickle.dumps(session))
    assert session.run(None, {"x": X})[0].tolist() == (X * 3).tolist()


def test_the_optimized_model_is_onnx_or_is_refused(tmp_path):
    path, options = with_external_weights(tmp_path), tachylite.SessionOptions()
    for source in (path, model("(float[2, 2] x) => (float[2, 2] y) { y = Add(x, x) }")):
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        tachylite.InferenceSession(source, options)
        written = onnxruntime.InferenceSession(options.optimized_model_filepath)
        assert written.run(None, {"x": X})[0].tolist() == (X * 2).tolist()
    (tmp_path / "other").mkdir()
    for name in ("other/optimized.onnx", "optimized.ort"):
        options.optimized_model_filepath = str(tmp_path / name)
        with pytest.raises(tachylite.Unsupported, match="optimized_model_filepath"):
            tachylite.InferenceSession(path, options)


def test_a_dimension_is_overridden_by_its_denotation(engine):
    proto = onnx.load_from_string(ADD)
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options = engine.SessionOptions()
    options.add_free_dimension_override_by_denotation("data_batch", 3)
    session = engine.InferenceSession(proto.SerializeToString(), options)
    assert session.get_inputs()[0].shape == [3, 2]


def test_none_is_no_entry_of_a_feed(engine):
    total, _ = engine.InferenceSession(ADD).run(None, {"x": X, "y": None, "absent": None})
    assert total.tolist() == [[11, 22], [31, 42]]


def test_an_array_with_gaps_is_copied_when_it_is_bound(engine):
    session, array = engine.InferenceSession(ADD), X.copy().T
    binding = session.io_binding()
    binding.bind_cpu_input("x", array)
    binding.bind_output("minus")
    array[:] = 0
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == (-X.T).tolist()
