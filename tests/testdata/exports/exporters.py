"""Runs the exporters' own command lines on seeded checkpoints."""

import io
import logging
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import transformers

from testdata.exports import checkpoints
from testdata.exports.catalogue import Export
from testdata.exports.conversions import CONVERSIONS


def genai(checkpoint: Path, output: Path, arguments: list[str]) -> None:
    # The builder is a script that imports its neighbours.
    scripts = str(distribution("onnxruntime-genai").locate_file("onnxruntime_genai/models"))
    sys.path.append(scripts)
    read_gemma_as_published()
    folders = ["-i", checkpoint, "-o", output, "-c", checkpoint.with_name("cache")]
    sys.argv[1:] = [*map(str, folders), *arguments]
    runpy.run_module("builder", run_name="__main__")


def read_gemma_as_published() -> None:
    """The builder looks for Gemma 3's two rotary bases where transformers 4 kept them."""
    settings = transformers.Gemma3TextConfig
    settings.rope_theta, settings.rope_local_base_freq = 1e6, 1e4
    import_module("builders").Gemma3Model.make_rope_init = lambda builder, config: None


def optimum(checkpoint: Path, output: Path, arguments: list[str]) -> None:
    sys.argv[1:] = ["export", "onnx", "--model", str(checkpoint), *arguments, str(output)]
    runpy.run_module("optimum.commands.optimum_cli", run_name="__main__")


def write(export: Export, arguments: str, output: Path, scratch: Path) -> None:
    """`scratch` keeps the checkpoints between calls."""
    checkpoint, log = scratch / export.architecture, io.StringIO()
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(log), redirect_stderr(log):
            if not checkpoint.exists():
                checkpoints.save(export.architecture, checkpoint)
            run = genai if export.exporter == "genai" else optimum
            run(checkpoint, output, arguments.split())
            if export.conversion:
                CONVERSIONS[export.conversion](output / "model.onnx")
    except BaseException as error:
        error.add_note(f"{export} printed:\n{log.getvalue()}")
        raise
