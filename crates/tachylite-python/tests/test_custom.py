"""Custom operators: Python functions, and onnxruntime-extensions' library."""

import json
import multiprocessing
import pickle

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions
import pytest
from models import model
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

import tachylite

MY = ', "my": 1'


def test_a_function_takes_arrays_and_attributes():
    def describe(x, left_out, scale, prefix):
        assert left_out is None
        kept = x[x > 0].astype(np.float64) * scale
        return kept, [f"{prefix}{len(kept)}"]

    tachylite.register_operator("my", "Describe", describe, [np.float32, str])
    graph = """(float[n] x) => (float[m] y, string[1] text) {
        kept, text = my.Describe<scale = 2.0, prefix = "é">(x, "") y = Neg(kept) }"""
    session = tachylite.InferenceSession(model(graph, more=MY))
    for copy in (session, pickle.loads(pickle.dumps(session))):
        y, text = copy.run(None, {"x": np.array([1, -1, 3], np.float32)})
        assert (y.dtype, y.tolist(), text.tolist()) == (np.float32, [-2, -6], ["é2"])


def test_an_exception_is_the_cause_of_an_error_that_names_the_node():
    def fussy(x):
        if x[0] < 0:
            raise KeyboardInterrupt
        return x * (1 // int(x[0]))

    file = model("(float[1] x) => (float[1] y) { [check] y = my.Fussy(x) }", more=MY)
    with pytest.raises(tachylite.Unsupported, match=r"my\.Fussy"):
        tachylite.InferenceSession(file)
    tachylite.register_operator("my", "Fussy", fussy)
    session = tachylite.InferenceSession(file)
    with pytest.raises(tachylite.Error, match='Fussy "check": ZeroDivisionError') as raised:
        session.run(None, {"x": [0]})
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(KeyboardInterrupt):
        session.run(None, {"x": [-1]})
    assert session.run(None, {"x": [1]})[0].tolist() == [1]


def tokenizing(operator, outputs, **attributes):
    """A model that tokenizes texts, and adds one to each id."""
    nodes = [
        make_node(operator, ["text"], outputs, "split", domain="ai.onnx.contrib", **attributes),
        make_node("Constant", [], ["one"], value_int=1),
        make_node("Add", [outputs[0], "one"], ["next"]),
    ]
    text = make_tensor_value_info("text", onnx.TensorProto.STRING, [None])
    results = [
        make_tensor_value_info(it, onnx.TensorProto.INT64, None) for it in ["next", *outputs]
    ]
    opsets = [make_opsetid("", 18), make_opsetid("ai.onnx.contrib", 1)]
    graph = make_graph(nodes, "tokenizer", [text], results)
    return make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def with_extensions(engine, file):
    options = engine.SessionOptions()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    return engine.InferenceSession(file, options, ["CPUExecutionProvider"])


WORD_PIECES = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "##s", "sat"])
LETTERS = ["<|endoftext|>", *map(chr, range(33, 324)), "th", "the", "Ġc", "at"]
BERT = tokenizing("BertTokenizer", ["ids", "types", "mask"], vocab_file=WORD_PIECES)
GPT2 = tokenizing(
    "GPT2Tokenizer",
    ["ids", "mask"],
    vocab=json.dumps({token: number for number, token in enumerate(LETTERS)}),
    merges="#version: 0.2\nt h\nth e\nĠ c\na t\n",
)


def results(session):
    batches = [["the cats sat"], ["The café sat, and sat"], ["the cat", "cats sat the cat"]]
    return [output for texts in batches for output in session.run(None, {"text": texts})]


def results_of_onnxruntime():
    return [results(with_extensions(onnxruntime, file)) for file in (BERT, GPT2)]


def test_the_tokenizers_of_onnxruntime_extensions():
    # The library remembers the first engine that loads it, so the two cannot share a process.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        wanted = pool.apply(results_of_onnxruntime)
    for file, expected in zip((BERT, GPT2), wanted, strict=True):
        session = with_extensions(tachylite, file)
        for copy in (session, pickle.loads(pickle.dumps(session))):
            for ours, theirs in zip(results(copy), expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_librarys_failures_are_errors_and_a_saved_model_never_loads_it(tmp_path):
    with pytest.raises(tachylite.Error, match="no-such-library"):
        tachylite.SessionOptions().register_custom_ops_library("no-such-library.so")
    session = with_extensions(tachylite, BERT)
    # These kernels throw C++ exceptions.
    with pytest.raises(tachylite.Error, match=r'BertTokenizer "split": .*one or two'):
        session.run(None, {"text": ["a", "b", "c"]})
    without_vocabulary = tokenizing("BertTokenizer", ["ids", "types", "mask"])
    with pytest.raises(tachylite.Error, match="vocab_file"):
        with_extensions(tachylite, without_vocabulary).run(None, {"text": ["a"]})

    session.save(tmp_path / "model.tachy")
    with pytest.raises(tachylite.Unsupported, match=r"ai\.onnx\.contrib\.BertTokenizer"):
        tachylite.InferenceSession(tmp_path / "model.tachy")
    (ids,) = with_extensions(tachylite, tmp_path / "model.tachy").run(["ids"], {"text": ["cats"]})
    assert ids.tolist() == [2, 6, 7, 3]


def test_an_output_has_its_declared_type_and_never_changes_its_kind():
    tachylite.register_operator("my", "Order", np.argsort)
    declared = model("(float[2] x) => (int64[2] y) { y = my.Order(x) }", more=MY)
    (y,) = tachylite.InferenceSession(declared).run(None, {"x": [5, 3]})
    assert (y.dtype, y.tolist()) == (np.int64, [1, 0])
    hidden = model("(float[2] x) => (float[2] y) { at = my.Order(x) y = Neg(at) }", more=MY)
    with pytest.raises(tachylite.Error, match="int64, not f32; output_types"):
        tachylite.InferenceSession(hidden).run(None, {"x": [5, 3]})
