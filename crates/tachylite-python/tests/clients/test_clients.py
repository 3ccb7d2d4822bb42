"""The quick ones among the programs. `cargo xtask python-clients` runs them all."""

import os
from pathlib import Path

import pytest
from compare import QUICK, Program


@pytest.mark.parametrize("program", QUICK, ids=lambda program: program.command)
def test_a_program_gets_onnxruntimes_results(
    program: Program, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    if not (packages := os.environ.get("TACHYLITE_PYTHON_CLIENTS")):
        pytest.skip("needs the packages that `cargo xtask test` installs")
    monkeypatch.setenv("PYTHONPATH", packages, prepend=os.pathsep)
    program.check(tmp_path)
