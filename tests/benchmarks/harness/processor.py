"""The processor's limits, and a way to hold a peer to AVX2.

Both are in `processor.c`, which the system's C compiler builds on first use.

    python -m benchmarks.harness.processor avx2 2
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).with_suffix(".c")

FLAGS = {
    "avx512": ("-DLANES=16", "-mavx512f"),
    "avx2": ("-DLANES=8", "-mavx2", "-mfma"),
    "neon": ("-DLANES=4",),
    "portable": ("-DLANES=4",),
}

MEMORY_BYTES = 1 << 30
"""Far more than any cache holds."""

ROUNDS = 7


class ProcessorError(Exception):
    """There is no C compiler, or the processor cannot do what was asked."""


@dataclass(frozen=True)
class Limits:
    """The best of a few rounds, over all the threads."""

    gflops: float
    """Multiply-adds of `f32` in registers, each counted as two operations."""
    gbps: float
    """Reading from memory."""


@cache
def library(instruction_set: str) -> ctypes.CDLL:
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    path = SOURCE.parent / "__pycache__" / f"processor-{instruction_set}-{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        options = ("-O2", "-ffp-contract=fast", "-shared", "-fPIC", *FLAGS[instruction_set])
        try:
            subprocess.run(["cc", *options, str(SOURCE), "-o", str(draft)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise ProcessorError(f"cannot compile {SOURCE.name}: {error}") from error
        draft.replace(path)
    loaded = ctypes.CDLL(str(path))
    loaded.multiply_add.argtypes = (ctypes.c_size_t, ctypes.c_float)
    loaded.read_memory.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    loaded.multiply_add.restype = loaded.read_memory.restype = ctypes.c_double
    return loaded


def best_rate(work: Callable[[int], float], threads: int) -> float:
    """Billions per second of whatever `work` counts, given each thread's number."""
    with ThreadPoolExecutor(threads) as pool:

        def rate() -> float:
            start = time.perf_counter()
            return sum(pool.map(work, range(threads))) / (time.perf_counter() - start) / 1e9

        return max(rate() for _ in range(ROUNDS))


def limits(instruction_set: str, threads: int) -> Limits:
    """Measures them, in about a second. The processor must have the instruction set."""
    probes = library(instruction_set)
    shares = np.array_split(np.ones(MEMORY_BYTES // 4, np.float32), threads)

    def read(thread: int) -> float:
        return float(probes.read_memory(shares[thread].ctypes.data, shares[thread].nbytes))

    gflops = best_rate(lambda _: float(probes.multiply_add(10_000_000, 0.5)), threads)
    return Limits(gflops, best_rate(read, threads))


def hide_avx512() -> None:
    """Makes libraries that this process loads from now on see a processor without AVX-512.

    onnxruntime has no such switch. Linux can trap the `cpuid` instruction, on most processors.
    """
    if not library("portable").hide_avx512():
        raise ProcessorError("this system cannot trap cpuid, so a peer cannot be held to AVX2")


def require_avx2() -> None:
    """Fails unless this process is held to AVX2. A fork server skips preloads in silence."""
    if library("portable").sees_avx512():
        raise ProcessorError("AVX-512 could not be hidden from the peer")


if __name__ == "__main__":
    print(limits(sys.argv[1], int(sys.argv[2])))
