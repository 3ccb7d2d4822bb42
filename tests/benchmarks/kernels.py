"""Checks and times single kernels: convolutions, and work that only moves memory.

Convolutions meet cuDNN on the GPU and onnxruntime on the CPU. Elementwise kernels and reductions
are held against the bandwidth of a copy on the same GPU. The exit status is 1 if Tachylite failed
or was wrong. docs/performance.md gives the method.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.harness import results, rounds
from benchmarks.harness.engines import WARM_UP_SECONDS, Bound, Tachylite, latencies
from benchmarks.harness.peers import Subject, capture, describe_cuda, onnxruntime_cpu
from benchmarks.harness.results import Check, Comparison, Timings, figure
from benchmarks.harness.rounds import Machine, Workload, cpu_options, progress, usable_cores
from benchmarks.problems.single_kernels import CONVOLUTIONS, STREAMS, Convolution, Stream
from testdata.data_sets import Arrays, DataSet, Oracle

TABLES = ("cudnn", "onnxruntime", "bandwidth")


class CuDnn:
    """A convolution in f16, channels last, by the algorithm that cuDNN finds fastest."""

    def __init__(self, problem: Convolution) -> None:
        self.problem = problem
        self.description = describe_cuda()
        torch.backends.cudnn.benchmark = True

    def bind(self, inputs: Arrays) -> Bound:
        problem = self.problem
        # Moving an axis changes no memory, so both tensors stay channels last.
        stored = np.ascontiguousarray(np.moveaxis(problem.weights(), 1, -1))
        weights = torch.tensor(stored).half().cuda().movedim(-1, 1)
        convolve = getattr(torch.nn.functional, f"conv{len(problem.size)}d")

        def call(x: torch.Tensor) -> torch.Tensor:
            settings = problem.stride, problem.padding, 1, problem.groups
            result: torch.Tensor = convolve(x.movedim(-1, 1), weights, None, *settings)
            return result.movedim(1, -1)

        return capture(call, [torch.tensor(inputs["x"]).cuda()])


def copy_bandwidth() -> float:
    """The most GB/s, read plus written, of five copies of 256 MiB, by the device's clock."""
    source = torch.rand(1 << 26, device="cuda")
    destination = torch.empty_like(source)

    def copy() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        # The timed copy is queued behind another, so that launching it is not timed.
        destination.copy_(source)
        start.record()
        destination.copy_(source)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    latencies(copy, WARM_UP_SECONDS, 1)
    return 2 * source.nbytes / min(copy() for _ in range(5)) / 1e6


@dataclass
class Bandwidth:
    """One stream's rounds."""

    stream: Stream
    moved_bytes: int
    timings: Timings

    def rates(self) -> list[float]:
        """The GB/s of each round, by the device's clock."""
        times = (
            sum(kernel["ms"] for kernel in timing["kernels"]) for timing in self.timings.rounds
        )
        return [self.moved_bytes / time / 1e6 for time in times]

    def row(self, copies: list[float]) -> list[str]:
        if self.timings.failure:
            return [self.stream.title(), "failed", ""]
        rates = self.rates()
        shares = [rate / copy for rate, copy in zip(rates, copies, strict=False)]
        share = f"{statistics.median(shares):.0%}" if shares else ""
        return [self.stream.title(), figure(statistics.median(rates)), share]


class Bench:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments = arguments
        self.folder = folder
        self.checks: list[Check] = []
        self.peer_checks: list[Check] = []

    def write(self, model: onnx.ModelProto, inputs: Arrays) -> tuple[Path, DataSet]:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        onnx.save(model, folder / "model.onnx")
        Oracle(folder / "model.onnx").record(DataSet(folder), inputs)
        return folder / "model.onnx", DataSet(folder)

    def checked(
        self, title: str, file: Path, workload: Workload, target: str, precision: str
    ) -> Timings:
        """Adds Tachylite, with the data left on the target."""
        given = self.arguments
        options = (f"--target={target}", *cpu_options(given))
        engine = Tachylite(given.tachylite, file, options, target == "cpu", False, given.timeout)
        check = rounds.check(title, f"Tachylite {target}", precision, engine, workload.data_set)
        self.checks.append(check)
        return workload.timings_of(engine)

    def convolution(self, problem: Convolution, on_gpu: bool) -> Workload:
        given, title = self.arguments, problem.title()
        if not on_gpu:
            # A batch that fills a GPU would keep a CPU for seconds.
            problem = replace(problem, batch=4)
        target, precision, name = (
            ("gpu", "f16", "cuDNN") if on_gpu else ("cpu", "f32", "onnxruntime")
        )
        file, data_set = self.write(problem.model(on_gpu), problem.inputs(on_gpu))
        workload = Workload(data_set)
        ours = self.checked(title, file, workload, target, precision)
        subject = Subject(title, file, True, precision, given.threads)
        load = partial(CuDnn, problem) if on_gpu else partial(onnxruntime_cpu, subject)
        peer = rounds.isolated(load, given)
        check = rounds.check(title, name, precision, peer, data_set)
        self.peer_checks.append(check)
        theirs = workload.timings_of(peer)
        theirs.failure = check.disqualification()
        workload.comparisons.append(
            Comparison(title, problem.batch, f"{target} {precision}", name, ours, theirs)
        )
        return workload

    def bandwidth(self, stream: Stream) -> tuple[Workload, Bandwidth]:
        file, data_set = self.write(stream.model(), stream.inputs())
        workload = Workload(data_set)
        timings = self.checked(stream.title(), file, workload, "gpu", stream.dtype)
        arrays = (*data_set.read("input").values(), *data_set.read("output").values())
        return workload, Bandwidth(stream, sum(array.nbytes for array in arrays), timings)


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(prog="cargo xtask bench kernels", description=__doc__)
    rounds.add_arguments(parser)
    parser.add_argument("--tables", nargs="+", choices=TABLES, help="default: all that can be had")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    machine = Machine(arguments)
    tables = arguments.tables or (TABLES if machine.has_gpu() else ["onnxruntime"])
    bench = Bench(arguments, folder)

    progress("checking outputs")
    with ThreadPoolExecutor(usable_cores()) as pool:
        streaming = pool.map(bench.bandwidth, STREAMS if "bandwidth" in tables else [])
        convolving = [
            pool.submit(bench.convolution, problem, peer == "cudnn")
            for peer in tables
            if peer != "bandwidth"
            for problem in CONVOLUTIONS
        ]
        streams, convolutions = list(streaming), [job.result() for job in convolving]
    checks = bench.checks + bench.peer_checks
    comparisons = [comparison for workload in convolutions for comparison in workload.comparisons]
    bandwidths = [bandwidth for _, bandwidth in streams]
    print(results.accuracy(checks), flush=True)

    copies: list[float] = []
    for number in range(arguments.rounds):
        progress(f"round {number + 1} of {arguments.rounds}")
        for workload in (*convolutions, *(workload for workload, _ in streams)):
            workload.time_round(number, arguments.seconds)
        if streams and torch.cuda.is_available():
            copies.append(copy_bandwidth())
        rates = {bandwidth.stream.title(): bandwidth.rates() for bandwidth in bandwidths}
        machine.save(**results.record(checks, comparisons), copy_gbps=copies, gbps=rates)

    print(results.latency(comparisons))
    print(results.means(comparisons))
    if bandwidths:
        copy = figure(statistics.median(copies)) if copies else "not measured: it needs CUDA"
        rows = [["a copy", copy, ""], *(bandwidth.row(copies) for bandwidth in bandwidths)]
        print(results.table(["kernel", "GB/s", "share of a copy"], rows))
    failures = [
        f"{bandwidth.stream.title()}: {bandwidth.timings.failure}"
        for bandwidth in bandwidths
        if bandwidth.timings.failure
    ]
    for note in (*machine.notes(), *results.notes(checks, comparisons), *failures):
        print(f"- {note}")
    right = all(check.passed() for check in bench.checks)
    return (
        0
        if right and not failures and not any(comparison.ours.failure for comparison in comparisons)
        else 1
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
