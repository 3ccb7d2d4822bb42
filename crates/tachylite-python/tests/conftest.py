"""Fixtures."""

import importlib

import pytest


@pytest.fixture(params=["tachylite", "onnxruntime"])
def engine(request):
    """Each of the two packages. What passes on onnxruntime is known to be its behaviour."""
    return importlib.import_module(request.param)
