"""What a benchmark finds, how it is judged, and how it is shown."""

import math
import statistics
from dataclasses import asdict, dataclass, field

import numpy as np

from benchmarks.harness.engines import Startup, Timing
from benchmarks.harness.processor import Limits
from testdata.data_sets import Array

TOLERANCE = {"f32": 1e-4, "f16": 2e-2, "bf16": 1e-1, "int8": 2e-2}

GROSS_DEVIATION = 0.25


def deviation(actual: list[Array], expected: list[Array], precision: str) -> float:
    """How far the worst output is off; infinite for a wrong shape or a value that is not finite.

    In f32 this is the largest difference over the largest expected value. Otherwise single
    elements stray, and it is the norm of the difference over that of the expected values.
    """
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return math.inf
    order = math.inf if precision == "f32" else 2
    worst = 0.0
    for ours, theirs in zip(actual, expected, strict=True):
        exact = theirs.astype(np.float64).ravel()
        ratio = np.linalg.norm(ours.ravel() - exact, order) / np.linalg.norm(exact, order)
        worst = max(worst, float(ratio)) if np.isfinite(ratio) else math.inf
    return worst


@dataclass
class Check:
    """One engine's outputs for one data set, against onnxruntime's."""

    model: str
    engine: str
    precision: str
    shape: str
    deviation: float | None = None
    failure: str | None = None

    def passed(self) -> bool:
        return self.deviation is not None and self.deviation <= TOLERANCE[self.precision]

    def disqualification(self) -> str | None:
        """Why the engine's time would mean nothing. One that merely rounds worse is timed."""
        is_wrong = self.deviation is not None and self.deviation > GROSS_DEVIATION
        return self.failure or ("it computes something else" if is_wrong else None)


@dataclass
class Timings:
    """One engine's rounds on one model and batch."""

    rounds: list[Timing] = field(default_factory=list)
    starts: list[Startup] = field(default_factory=list)
    """With empty caches, then once a round with those that this left."""
    failure: str | None = None

    def medians(self) -> list[float]:
        return [timing["median_ms"] for timing in self.rounds]

    def cell(self) -> str:
        if self.failure or not self.rounds:
            return "failed" if self.failure else "not run"
        medians = self.medians()
        return (
            f"{figure(statistics.median(medians))} ({figure(min(medians))}-{figure(max(medians))})"
        )


@dataclass
class Comparison:
    """Tachylite and one peer on one model and batch."""

    model: str
    batch: int
    setting: str
    peer: str
    ours: Timings
    theirs: Timings

    def ratio(self) -> float | None:
        """Tachylite's time over the peer's, as the median of the rounds: below 1 is faster."""
        if any(timings.failure or not timings.rounds for timings in (self.ours, self.theirs)):
            return None
        pairs = zip(self.ours.medians(), self.theirs.medians(), strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)


def record(checks: list[Check], comparisons: list[Comparison]) -> dict[str, object]:
    """Every measurement, as plain data."""
    return {
        "checks": [asdict(check) | {"passed": check.passed()} for check in checks],
        "comparisons": [
            asdict(comparison) | {"ratio": comparison.ratio()} for comparison in comparisons
        ],
    }


def figure(value: float) -> str:
    """Three significant digits, never in exponent form."""
    return f"{value:.3g}" if value < 999 else f"{value:.0f}"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def accuracy(checks: list[Check]) -> str:
    rows = [
        [
            check.model,
            check.engine,
            check.precision,
            check.shape,
            "" if check.deviation is None else f"{check.deviation:.1e}",
            "ok" if check.passed() else "FAILED" if check.failure else "WRONG",
        ]
        for check in checks
    ]
    return table(["model", "engine", "precision", "input", "deviation", "verdict"], rows)


def latency(comparisons: list[Comparison]) -> str:
    rows = [
        [
            comparison.model,
            str(comparison.batch),
            comparison.setting,
            comparison.ours.cell(),
            comparison.peer,
            comparison.theirs.cell(),
            "" if (ratio := comparison.ratio()) is None else figure(ratio),
        ]
        for comparison in comparisons
    ]
    header = ["model", "batch", "setting", "Tachylite, ms", "peer", "peer, ms", "time ratio"]
    return table(header, rows)


def means(comparisons: list[Comparison]) -> str:
    """The ratios of each setting, peer and batch, over the models."""
    groups: dict[tuple[str, str, int], list[float]] = {}
    for comparison in comparisons:
        if (ratio := comparison.ratio()) is not None:
            groups.setdefault((comparison.setting, comparison.peer, comparison.batch), []).append(
                ratio
            )
    rows = [
        [
            *map(str, (*key, len(ratios))),
            figure(statistics.geometric_mean(ratios)),
            figure(max(ratios)),
        ]
        for key, ratios in groups.items()
    ]
    return table(["setting", "peer", "batch", "models", "geometric mean", "worst ratio"], rows)


def shares(comparisons: list[Comparison], limits: Limits) -> str:
    """How near each model comes to the time that its arithmetic, or else its bytes, must take.

    Arithmetic is counted as the model states it, so doing less of it can pass 100%.
    """
    rows = []
    for comparison in {
        (comparison.model, comparison.batch): comparison
        for comparison in comparisons
        if comparison.ours.rounds
    }.values():
        kernels, time = (
            comparison.ours.rounds[0]["kernels"],
            statistics.median(comparison.ours.medians()),
        )
        gflops, gbps = (
            sum(kernel[amount] for kernel in kernels) / time / 1e6 for amount in ("flops", "bytes")
        )
        share, limit = max((gflops / limits.gflops, "FMA"), (gbps / limits.gbps, "bandwidth"))
        cells = figure(gflops), figure(gbps), f"{share:.0%} of {limit}"
        rows.append([comparison.model, str(comparison.batch), *cells])
    rows.append(["the limits", "", figure(limits.gflops), figure(limits.gbps), ""])
    return table(["model", "batch", "GFLOP/s", "GB/s", "share of the limit"], rows)


def startup(comparisons: list[Comparison]) -> str:
    def cells(timings: Timings) -> list[str]:
        cold, warm = timings.starts[:1], timings.starts[1:]
        medians = (
            statistics.median(start.seconds for start in starts)
            for starts in (cold, warm)
            if starts
        )
        peak = max((start.peak_bytes or 0 for start in warm), default=0)
        return [" / ".join(map(figure, medians)), f"{peak / 2**20:.0f}" if peak else ""]

    rows = [
        [
            comparison.model,
            comparison.setting,
            *cells(comparison.ours),
            comparison.peer,
            *cells(comparison.theirs),
        ]
        for comparison in comparisons
        if comparison.ours.starts
    ]
    figures = ["first result, cold / warm, s", "peak MiB"]
    return table(["model", "setting", *figures, "peer", *figures], rows)


def new_sizes(sweeps: dict[tuple[str, str], Timing]) -> str:
    rows = []
    for key, timing in sweeps.items():
        extras = [run["first_ms"] - run["again_ms"] for run in timing["new_sizes"]]
        rows.append([*key, figure(statistics.median(extras)), figure(max(extras))])
    return table(["model", "setting", "a new length adds, ms", "at most"], rows)


def gpu_memory(comparisons: list[Comparison]) -> str:
    rows = {}
    for comparison in comparisons:
        if memory := comparison.ours.rounds and comparison.ours.rounds[0]["gpu_memory"]:
            sizes = [memory[f"{part}_bytes"] / 2**20 for part in ("held", "weight", "activation")]
            held, weights, activations = sizes
            key = comparison.model, str(comparison.batch), comparison.setting
            rows[key] = [*key, *map(figure, (*sizes, (held - weights) / activations))]
    header = ["model", "batch", "setting", "GPU memory, MiB", "weights", "live activations"]
    return table([*header, "the rest over those"], list(rows.values())) if rows else ""


def notes(checks: list[Check], comparisons: list[Comparison]) -> list[str]:
    """The peers' versions and every failure, each once."""
    timings = (timing for comparison in comparisons for timing in comparison.theirs.rounds)
    lines = [timing["engine"] for timing in timings if "engine" in timing]
    lines += [
        f"{check.model}, {check.engine}, {check.precision}: {check.failure}"
        for check in checks
        if check.failure
    ]
    lines += [
        f"{comparison.model}, Tachylite, {comparison.setting}: {comparison.ours.failure}"
        for comparison in comparisons
        if comparison.ours.failure
    ]
    lines += [
        f"{comparison.model}, {comparison.peer}, while timing: {comparison.theirs.failure}"
        for comparison in comparisons
        if comparison.theirs.failure and comparison.theirs.rounds
    ]
    return list(dict.fromkeys(" ".join(line.split()) for line in lines))
