"""Embeds a Parquet file of sentences on a Ray cluster, with one session for each worker.

    pip install ./crates/tachylite-python "ray[data]" tokenizers
    ray start --head --disable-usage-stats
    python embed_parquet.py model.onnx tokenizer.json sentences.parquet embeddings --workers 8

The model is an encoder such as Xenova/all-MiniLM-L6-v2, as ONNX or as a saved model. Every machine
needs the packages, and a way to the Parquet files; the model travels with the session.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from tokenizers import Tokenizer

import tachylite

Batch = dict[str, NDArray[Any]]

MOST_TOKENS = 512


class Embedder:
    """Adds a column `embedding` to batches that have a column `sentence`."""

    def __init__(self, session: tachylite.InferenceSession, tokenizer: Tokenizer) -> None:
        self.session = session
        self.tokenizer = tokenizer
        tokenizer.enable_padding()
        tokenizer.enable_truncation(MOST_TOKENS)

    def __call__(self, batch: Batch) -> Batch:
        encodings = self.tokenizer.encode_batch(batch["sentence"].tolist())
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        columns = {
            "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(mask),
        }
        feed = {port.name: columns[port.name] for port in self.session.get_inputs()}
        states = self.session.run(None, feed)[0]
        sums = (states * mask[..., None].astype(states.dtype)).sum(axis=1)
        return {**batch, "embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def open_session(model: Path, threads: int) -> tachylite.InferenceSession:
    """A session made from bytes is pickled with them, so other machines need no file."""
    options = tachylite.SessionOptions(intra_op_num_threads=threads)
    return tachylite.InferenceSession(model.read_bytes(), options)


def embed(
    sentences: str,
    destination: str,
    arguments: tuple[object, ...],
    *,
    workers: int,
    threads: int = 1,
    batch_size: int = 32,
    embedder: Callable[..., Embedder] = Embedder,
) -> None:
    """Each worker makes an `embedder` of `arguments`. If one dies, Ray does its batches again."""
    # Reading comes first, since it stalls if the workers have taken the cores that it needs.
    rows = ray.data.read_parquet(sentences).repartition(4 * workers).materialize()
    rows.map_batches(
        embedder,
        fn_constructor_args=arguments,
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
    ).write_parquet(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description="Embeds a Parquet file of sentences with Ray.")
    parser.add_argument("model", type=Path, help="a model without external data, or a saved one")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("sentences", help="a Parquet file or folder with a column `sentence`")
    parser.add_argument("destination", help="the folder to write to")
    parser.add_argument("--workers", type=int, required=True, help="leave Ray a core to write with")
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    given = parser.parse_args()
    # Left to itself, Ray would start a cluster that listens on every interface.
    ray.init(address="auto")
    arguments = (open_session(given.model, given.threads), Tokenizer.from_file(given.tokenizer))
    embed(
        given.sentences, given.destination, arguments, workers=given.workers, threads=given.threads
    )


if __name__ == "__main__":
    main()
