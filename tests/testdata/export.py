"""Writes models as ONNX files, each with two data sets and onnxruntime's outputs for them.

    FOLDER/NAME/model.onnx
    FOLDER/NAME/test_data_set_0/    the shape that benchmarks time, at batch 1
    FOLDER/NAME/test_data_set_1/    another size along every dynamic axis

A model is written again only when the scripts or the packages that made it have changed.
"""

import argparse
import hashlib
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch

from testdata.data_sets import DataSet, Oracle
from testdata.zoo import GROUPS, MODELS, expand
from testdata.zoo.model import Adapter, Exporter, Model


def fingerprint(seeded: bool) -> str:
    """A hash of everything that decides what an export holds."""
    digest = hashlib.sha256(b"seeded" if seeded else b"published")
    here = Path(__file__).parent
    for script in (here / "data_sets.py", here / "export.py", *sorted(here.glob("zoo/*.py"))):
        digest.update(script.read_bytes())
    for package in ("torch", "transformers", "timm", "onnxscript", "onnxruntime"):
        digest.update(version(package).encode())
    return digest.hexdigest()


def write_onnx(model: Model, seeded: bool, file: Path) -> None:
    if model.published and not seeded:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(*model.published), file)
        return

    # An exporter takes an example's size of 1, or a mask that hides nothing, for a constant.
    example = tuple(torch.from_numpy(array) for array in model.inputs.irregular().values())
    axes = model.inputs.axes()
    dynamo = model.exporter is Exporter.DYNAMO
    network = model.network(seeded)
    # The dynamo exporter counts an adapter's `*arguments` as one argument.
    shapes = (tuple(axes.values()),) if isinstance(network, Adapter) else tuple(axes.values())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            example,
            str(file),
            input_names=list(axes),
            output_names=list(model.outputs),
            opset_version=model.opset,
            dynamo=dynamo,
            dynamic_shapes=shapes if dynamo else None,
            dynamic_axes=None if dynamo else axes,
            external_data=dynamo,
            verbose=False,
        )
    if model.quantise:
        model.quantise(file, model.inputs)


def export(name: str, folder: Path, seeded: bool, threads: int) -> None:
    """Writes one model. It appears whole or not at all."""
    started = time.perf_counter()
    torch.set_num_threads(threads)
    model = MODELS[name]
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        draft = Path(scratch) / name
        draft.mkdir()
        write_onnx(model, seeded, draft / "model.onnx")
        oracle = Oracle(draft / "model.onnx")
        oracle.record(DataSet(draft / "test_data_set_0"), model.inputs.timed(1))
        oracle.record(DataSet(draft / "test_data_set_1"), model.inputs.irregular())
        del oracle  # It holds the files open.
        (draft / "fingerprint").write_text(fingerprint(seeded))
        shutil.rmtree(folder / name, ignore_errors=True)
        draft.rename(folder / name)
    print(f"exported {name} in {time.perf_counter() - started:.0f} s", file=sys.stderr)


def prepare(names: list[str], folder: Path, seeded: bool) -> dict[str, str]:
    """Brings the named models up to date, in parallel. Returns why each one that failed did."""
    folder.mkdir(parents=True, exist_ok=True)
    stamps = {name: folder / name / "fingerprint" for name in names}
    current = fingerprint(seeded)
    stale = [
        name for name, file in stamps.items() if not file.exists() or file.read_text() != current
    ]
    if not stale:
        return {}
    print(f"exporting {', '.join(stale)} to {folder}", file=sys.stderr)
    cores = os.cpu_count() or 1
    workers = min(cores, len(stale))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = {name: pool.submit(export, name, folder, seeded, cores // workers) for name in stale}
    return {name: repr(error)[:600] for name, job in jobs.items() if (error := job.exception())}


def add_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    """The options that choose models."""
    parser.add_argument("--folder", type=Path, required=True, help="where the models are kept")
    parser.add_argument(
        "--models",
        nargs="+",
        choices=[*GROUPS, *MODELS],
        default=[default],
        metavar="NAME",
        help="models or groups of them, by default %(default)s: %(choices)s",
    )
    parser.add_argument("--seeded", action="store_true", help="seed all weights; use no network")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_arguments(parser, "all")
    parser.add_argument("--without", nargs="*", default=[], metavar="NAME", help="all but these")
    arguments = parser.parse_args()
    names = [name for name in expand(arguments.models) if name not in arguments.without]
    failures = prepare(names, arguments.folder, arguments.seeded)
    for name, reason in failures.items():
        print(f"could not export {name}: {reason}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
