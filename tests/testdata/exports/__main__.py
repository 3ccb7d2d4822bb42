"""Brings an exporter's models up to date as `FOLDER/NAME`, each with a recording in `recorded`.

Each exporter needs its own version of transformers, and so a process of its own.
"""

import argparse
import hashlib
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from testdata.exports.catalogue import EXPORTS

PACKAGES = {"genai": "onnxruntime-genai", "optimum": "optimum-onnx"}


def fingerprint(exporter: str) -> str:
    """A hash of everything that decides what an export holds."""
    digest = hashlib.sha256()
    for script in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(script.read_bytes())
    for package in (PACKAGES[exporter], "torch", "transformers", "onnxruntime"):
        digest.update(version(package).encode())
    return digest.hexdigest()


def export(name: str, folder: Path, scratch: Path) -> None:
    # These take seconds to import, which a run that finds nothing to do is spared.
    from testdata.exports import exporters, recording

    export, oracle = EXPORTS[name], folder
    exporters.write(export, export.arguments, folder, scratch)
    if export.oracle:
        oracle = scratch / name
        exporters.write(export, export.oracle, oracle, scratch)
    recording.record(oracle, folder / "recorded")
    (folder / "recorded/accuracy").write_text(export.accuracy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exporter", choices=list(PACKAGES))
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    current = fingerprint(arguments.exporter)
    for folder in arguments.folder.glob(f"{arguments.exporter}_*"):
        stamp = folder / "recorded/fingerprint"
        if not stamp.exists() or stamp.read_text() != current:
            shutil.rmtree(folder)
    with tempfile.TemporaryDirectory() as scratch:
        for name in EXPORTS:
            folder = arguments.folder / name
            if EXPORTS[name].exporter == arguments.exporter and not folder.exists():
                export(name, folder, Path(scratch))
                (folder / "recorded/fingerprint").write_text(current)


if __name__ == "__main__":
    main()
