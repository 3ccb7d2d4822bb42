"""The Ray example, on a cluster that can reach nothing but loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from embed_parquet import Embedder, open_session
from tokenizers import Tokenizer, models, pre_tokenizers

TESTS = Path(__file__).parent
WORDS = ["[PAD]", "cats", "dogs", "sleep", "chase", "on", "warm", "sofas"]

# The cluster's processes end with the first one in their namespace, whatever happens to it.
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def can_isolate() -> bool:
    return bool(shutil.which("unshare")) and subprocess.run([*ISOLATE, "true"]).returncode == 0


def write_encoder(folder: Path) -> Tokenizer:
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> '
        "graph (int64[n, t] input_ids) => (float[n, t, 16] y)"
        "{ rows = Gather(table, input_ids) mixed = MatMul(rows, weights) y = Tanh(mixed) }"
    )
    random = np.random.default_rng(0)
    for name, rows in [("table", len(WORDS)), ("weights", 16)]:
        array = random.standard_normal((rows, 16), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, folder / "model.onnx")
    tokenizer = Tokenizer(models.WordLevel({word: code for code, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def run_cluster(folder: Path) -> None:
    # Without this file Ray asks cloud metadata services where it is, even with reporting off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Ray's sockets go here, and their paths must be short.
    with tempfile.TemporaryDirectory() as scratch:
        environment = {
            **os.environ,
            "HOME": str(folder),
            "PYTHONPATH": os.pathsep.join([str(TESTS.parent / "examples"), *sys.path]),
            # Each of these is a process that takes seconds to start.
            "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            # On any system, this makes loopback the node's address, which Ray otherwise probes for.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [*ISOLATE, sys.executable, str(TESTS / "ray_cluster.py"), str(folder)]
        subprocess.run(command, env=environment, check=True, timeout=600)


# Under CI nothing may be skipped, so there it fails with the complaint of `unshare`.
@pytest.mark.skipif(not (os.environ.get("CI") or can_isolate()), reason="needs a network namespace")
def test_the_rows_are_those_of_one_process_though_a_worker_is_killed(tmp_path: Path) -> None:
    tokenizer = write_encoder(tmp_path)
    random = np.random.default_rng(1)
    sentences = [" ".join(random.choice(WORDS[1:], random.integers(1, 12))) for _ in range(200)]
    rows = pa.table({"number": range(len(sentences)), "sentence": sentences})
    pq.write_table(rows, tmp_path / "sentences.parquet")

    run_cluster(tmp_path)

    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("worker-*"))) >= 2
    written = pq.read_table(tmp_path / "embeddings").sort_by("number")
    assert written["sentence"].to_pylist() == sentences
    alone = Embedder(open_session(tmp_path / "model.onnx", threads=1), tokenizer)
    expected = alone({"sentence": np.array(sentences)})["embedding"]
    # Batches are padded differently, which changes the order of sums.
    actual = np.array(written["embedding"].to_pylist())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)
