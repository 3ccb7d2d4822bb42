"""Inputs and expected outputs on disk, in the layout of ONNX's backend tests."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import numpy_helper

Array = NDArray[Any]
Arrays = dict[str, Array]


@dataclass(frozen=True)
class DataSet:
    """A folder of `input_K.pb` and `output_K.pb` files."""

    folder: Path

    def files(self, kind: str) -> list[Path]:
        """The files of the `input` or `output` tensors, in order."""
        count = len(list(self.folder.glob(f"{kind}_*.pb")))
        return [self.folder / f"{kind}_{index}.pb" for index in range(count)]

    def read(self, kind: str) -> Arrays:
        """The `input` or `output` tensors by name, in order."""
        tensors = (onnx.load_tensor(file) for file in self.files(kind))
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}

    def write(self, kind: str, arrays: Arrays) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for index, (name, array) in enumerate(arrays.items()):
            tensor = numpy_helper.from_array(array, name)
            onnx.save_tensor(tensor, self.folder / f"{kind}_{index}.pb")


class Oracle:
    """onnxruntime with its graph rewrites off, so that it computes what the file says."""

    def __init__(self, model: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def record(self, data_set: DataSet, inputs: Arrays) -> None:
        """Writes `inputs`, in the model's order, and the outputs they give."""
        ordered = {entry.name: inputs[entry.name] for entry in self.session.get_inputs()}
        names = [entry.name for entry in self.session.get_outputs()]
        data_set.write("input", ordered)
        data_set.write("output", dict(zip(names, self.session.run(names, ordered), strict=True)))
