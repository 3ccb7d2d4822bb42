"""Sessions whose files change after loading, in forked processes and in pickles."""

import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tachylite

DATA = "weights"


def export(path: Path, value: float, *, rows: int = 5000, external: bool = False) -> None:
    """Writes a model that gathers from a table filled with `value`."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> '
        "graph (int64[n] ids) => (float[n, 64] y) { y = Gather(table, ids) }"
    )
    table = np.full((rows, 64), value, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    path.with_name(DATA).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location=DATA)


def assert_gathers(session: tachylite.InferenceSession, value: float) -> None:
    (y,) = session.run(None, {"ids": np.array([0, 4999])})
    np.testing.assert_array_equal(y, np.full((2, 64), value, np.float32))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("external", [False, True])
def test_a_forked_process_runs_the_model_that_was_loaded(tmp_path: Path, external: bool) -> None:
    path = tmp_path / "model.onnx"
    export(path, 1, external=external)
    session = tachylite.InferenceSession(path, targets="cpu")

    def check_here_and_in_a_fork() -> None:
        assert_gathers(session, 1)
        child = multiprocessing.get_context("fork").Process(
            target=assert_gathers, args=(session, 1)
        )
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0

    export(path, 2, rows=10, external=external)
    check_here_and_in_a_fork()
    shutil.rmtree(tmp_path)
    check_here_and_in_a_fork()


@pytest.mark.parametrize("external", [False, True])
def test_a_pickle_knows_its_model_by_the_contents(tmp_path: Path, external: bool) -> None:
    path = tmp_path / "model.onnx"
    export(path, 1, external=external)
    pickled = pickle.dumps(tachylite.InferenceSession(path, targets="cpu"))
    assert len(pickled) < 2000
    export(path, 1, external=external)
    assert_gathers(pickle.loads(pickle.dumps(pickle.loads(pickled))), 1)
    export(path, 2, external=external)
    with pytest.raises(tachylite.InvalidModel, match="not the model that was pickled"):
        pickle.loads(pickled)


def test_a_session_whose_file_is_gone_is_pickled_with_its_model(tmp_path: Path) -> None:
    path = tmp_path / "model.onnx"
    export(path, 1, external=True)
    session = tachylite.InferenceSession(path, targets="cpu")
    with pytest.raises(tachylite.InvalidInput, match="external data"):
        session.save(path.with_name(DATA))
    path.with_name(DATA).unlink()
    assert_gathers(pickle.loads(pickle.dumps(session)), 1)
