"""Programs that import onnxruntime, each in an interpreter of its own."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from models import ADD, X

import tachylite
from tachylite._stand_in import FOLDER

IS_STAND_IN = """
import importlib.metadata, importlib.util, sys
import onnxruntime, tachylite
from onnxruntime.capi import _pybind_state, build_and_package_info
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf
assert onnxruntime.InferenceSession is InferenceSession is tachylite.InferenceSession
assert onnxruntime.capi.onnxruntime_pybind11_state.InvalidProtobuf is InvalidProtobuf
assert _pybind_state.get_available_providers()[-1] == "CPUExecutionProvider"
assert importlib.util.find_spec("onnxruntime").origin == onnxruntime.__file__
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__ != tachylite.__version__
"""


def python(*arguments, **keywords):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)


def output_of(*arguments, **keywords):
    ended = python(*arguments, **keywords)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_importing_replaces_nothing_and_replacing_too_late_is_an_error():
    ended = python(
        "-c",
        "import sys, tachylite; assert 'numpy' not in sys.modules\n"
        "import onnxruntime; assert onnxruntime.SessionOptions is not tachylite.SessionOptions\n"
        "tachylite.replace_onnxruntime()",
    )
    assert "Error: onnxruntime is already imported" in ended.stderr


def test_it_stands_in_where_onnxruntime_is_not_installed(tmp_path):
    for entry in Path(onnxruntime.__file__).parents[1].iterdir():
        if not entry.name.startswith("onnxruntime"):
            (tmp_path / entry.name).symlink_to(entry)
    program = f"""
import importlib.util, sys
sys.path.append({str(tmp_path)!r})
assert importlib.util.find_spec("onnxruntime") is None
import tachylite
tachylite.replace_onnxruntime()
tachylite.replace_onnxruntime()
{IS_STAND_IN}
assert importlib.util.find_spec("onnxruntime.transformers.io_binding_helper")
assert importlib.util.find_spec("onnxruntime.backend")
assert importlib.util.find_spec("onnxruntime.quantization") is None
"""
    output_of("-S", "-c", program)


def test_the_modules_that_it_brings_for_that_answer_as_onnxruntimes_do():
    from onnxruntime.transformers.io_binding_helper import TypeHelper

    ours = runpy.run_path(FOLDER / "onnxruntime/transformers/io_binding_helper.py")["TypeHelper"]
    session = tachylite.InferenceSession(ADD)
    for kind in ("onnx", "numpy", "torch"):
        name = f"get_io_{kind}_type_map"
        assert getattr(ours, name)(session) == getattr(TypeHelper, name)(session)
    assert ours.get_input_type(session, "x") == ours.get_output_type(session, "sum")
    for text in ("tensor(bool)", "tensor(int64)", "tensor(float16)", "tensor(bfloat16)"):
        assert ours.ort_type_to_onnx_type(text) == TypeHelper.ort_type_to_onnx_type(text)
        torch_type = TypeHelper.ort_type_to_torch_type(text)
        assert ours.ort_type_to_torch_type(text) == torch_type
        assert ours.torch_type_to_numpy_type(torch_type) == ours.ort_type_to_numpy_type(text)
    backend = runpy.run_path(FOLDER / "onnxruntime/backend.py")
    assert backend["run"](ADD, X)[1].tolist() == (-X).tolist()


WORKERS = f"""
import multiprocessing, subprocess, sys
if sys.argv[1] == "call" and __name__ == "__main__":
    import tachylite
    tachylite.replace_onnxruntime()

def check():
    exec({IS_STAND_IN!r})

if __name__ == "__main__":
    check()
    for method in multiprocessing.get_all_start_methods():
        worker = multiprocessing.get_context(method).Process(target=check)
        worker.start()
        worker.join()
        assert worker.exitcode == 0, method
    subprocess.run([sys.executable, "-c", {IS_STAND_IN!r}], check=True)
"""


@pytest.mark.parametrize("way", ["call", "command"])
def test_workers_of_every_kind_get_it_too(tmp_path, way):
    script = tmp_path / "workers.py"
    script.write_text(WORKERS)
    output_of(*(["-m", "tachylite"] if way == "command" else []), script, way)


@pytest.mark.parametrize("program", [["show.py"], ["-m", "show"]])
def test_the_command_runs_a_program_as_python_does(tmp_path, program):
    (tmp_path / "show.py").write_text(
        "import sys\n"
        "print(__name__, __file__, sys.argv, sys.path[0], sys.flags.optimize, sys.mark, input())\n"
        "import onnxruntime\n"
        "sys.exit(7 if onnxruntime.__file__.endswith('onnxruntime.py') else 8)"
    )
    # This is what a copy of the real one beside the script would do.
    (tmp_path / "onnxruntime.py").touch()
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.mark = 'customised'")
    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    keywords = {"cwd": tmp_path, "input": "typed", "env": os.environ | {"PYTHONPATH": paths}}
    plain = python("-O", *program, "-m", "--help", **keywords)
    replaced = python("-Om", "tachylite", *program, "-m", "--help", **keywords)
    assert (plain.returncode, replaced.returncode) == (7, 8), replaced.stderr
    assert replaced.stdout == plain.stdout


def test_the_command_without_a_program_says_how_to_use_it():
    ended = python("-m", "tachylite")
    assert ended.returncode == 2
    assert "usage" in ended.stderr


TOOLS = """
import sys, numpy, onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

class Samples(quantization.CalibrationDataReader):
    feeds = iter([{"x": numpy.eye(4, 32, dtype="f")}])
    def get_next(self):
        return next(self.feeds, None)

quantization.quant_pre_process("model.onnx", "folded.onnx", skip_symbolic_shape=True)
quantization.quantize_static("folded.onnx", "int8.onnx", Samples())
quantizer = MatMulNBitsQuantizer(onnx.load("folded.onnx"), block_size=32)
quantizer.process()
quantizer.model.save_model_to_file("int4.onnx")
"""


def test_the_real_tools_write_the_same_files(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> '
        "graph (float[n, 32] x) => (float[n, 32] y) { minus = Neg(w) y = MatMul(x, minus) }"
    )
    weights = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    real, replaced = tmp_path / "real", tmp_path / "replaced"
    real.mkdir()
    onnx.save(model, real / "model.onnx")
    shutil.copytree(real, replaced)
    output_of("-c", TOOLS, cwd=real)
    output_of("-m", "tachylite", "-c", TOOLS, cwd=replaced)
    for name in ("folded.onnx", "int8.onnx", "int4.onnx"):
        assert onnx.load(replaced / name).graph == onnx.load(real / name).graph
    assert [node.op_type for node in onnx.load(real / "int4.onnx").graph.node] == ["MatMulNBits"]


def test_the_environment_overrides_a_programs_providers_and_types(monkeypatch):
    square = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> '
        "graph (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"
    ).SerializeToString()
    monkeypatch.setenv("TACHYLITE_TARGETS", "ref,cpu")
    monkeypatch.setenv("TACHYLITE_PRECISION", "f16")
    session = tachylite.InferenceSession(square, providers=["CPUExecutionProvider"])
    assert session.targets == ["ref", "cpu"]
    assert (session.run(None, {"x": np.full((2, 2), 1 + 2.0**-12, np.float32)})[0] == 2).all()
