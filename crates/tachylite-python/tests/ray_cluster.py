"""Runs the Ray example on two local workers, one of which is killed. `test_ray.py` starts this.

It refuses to run anywhere but in a network namespace that has only loopback.
"""

import fcntl
import os
import signal
import socket
import struct
import sys
from pathlib import Path

import embed_parquet
import ray
from embed_parquet import Batch, Embedder
from tokenizers import Tokenizer

from tachylite import InferenceSession


class Doomed(Embedder):
    """Leaves a note of its process. The first worker to reach its third batch is killed."""

    def __init__(self, session: InferenceSession, tokenizer: Tokenizer, folder: Path) -> None:
        super().__init__(session, tokenizer)
        self.folder = folder
        self.batches = 0
        (folder / f"worker-{os.getpid()}").touch()

    def __call__(self, batch: Batch) -> Batch:
        self.batches += 1
        if self.batches == 3:
            try:
                (self.folder / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return super().__call__(batch)


def start_loopback() -> None:
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], interfaces
    set_interface_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_interface_flags, struct.pack("16sH22x", b"lo", up))


def main(folder: Path) -> None:
    start_loopback()
    ray.init(
        address="local",
        num_cpus=3,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=200 << 20,
    )
    try:
        session = embed_parquet.open_session(folder / "model.onnx", threads=1)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        embed_parquet.embed(
            str(folder / "sentences.parquet"),
            str(folder / "embeddings"),
            (session, tokenizer, folder),
            workers=2,
            batch_size=8,
            embedder=Doomed,
        )
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
