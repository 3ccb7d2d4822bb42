"""What onnxruntime's CPU provider generates with an export.

A recording is a folder of `.pb` tensors, with these for sequence N:

| name | what |
|---|---|
| `tokens_N` | all its tokens: a prompt, and then the greedy ones |
| `ends_N` | how many of them had been fed after each step |
| `logits_N` | a row for each step |

For an encoder-decoder model it also has the encoder's inputs, under their own names.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from testdata.data_sets import Array, Arrays, Oracle
from testdata.decoders.greedy import step_inputs

Schedule = list[tuple[list[int], int]]
"""For each sequence, the lengths of its prompt's pieces, and the count of tokens after them."""

SCHEDULE: Schedule = [([56], 31), ([150], 5), ([1], 5), ([21, 2, 50, 1, 60], 5)]
SCHEDULE_AFTER_ENCODER: Schedule = [([1], 31), ([1] * 4, 5)]


def element_type(port: onnxruntime.NodeArg) -> str:
    name: str = port.type.removeprefix("tensor(").removesuffix(")")
    return "float32" if name == "float" else name


def past_name(present: str, names: set[str]) -> str | None:
    candidates = {present.replace("present", prefix) for prefix in ("past", "past_key_values")}
    return next(iter(candidates & names), None)


class Sequence:
    """Feeds the caches of one run to the next. A model without any is given all the tokens."""

    def __init__(self, session: onnxruntime.InferenceSession, folder: Path, fixed: Arrays) -> None:
        self.session = session
        self.ports = {port.name: port for port in session.get_inputs()}
        self.tokens: list[int] = []
        sizes = {"batch_size": 1}
        if (file := folder / "genai_config.json").exists():
            decoder = json.loads(file.read_text())["model"]["decoder"]
            sizes["kv_cache_dim"] = decoder["head_size"]
            sizes["past_sliding_length"] = decoder.get("sliding_window", {}).get("window_size", 0)
        self.inputs: Arrays = {}
        for name, port in self.ports.items():
            if name.startswith("past"):
                shape = [
                    sizes.get(size, 0) if isinstance(size, str) else size for size in port.shape
                ]
                self.inputs[name] = np.zeros(shape, element_type(port))
        self.has_cache = bool(self.inputs)
        self.inputs |= {name: array for name, array in fixed.items() if name in self.ports}

    def feed(self, tokens: list[int]) -> Array:
        past = len(self.tokens) if self.has_cache else 0
        self.tokens += tokens
        for name, array in step_inputs(set(self.ports), self.tokens[past:], past).items():
            port = self.ports[name]
            rows = np.stack([array] * port.shape[0]) if len(port.shape) == 3 else array
            self.inputs[name] = rows.astype(element_type(port))
        outputs = run(self.session, self.inputs)
        for present, array in outputs.items():
            if cache := past_name(present, set(self.ports)):
                self.inputs[cache] = array
        return np.asarray(outputs["logits"][0, -1], np.float32)


def run(session: onnxruntime.InferenceSession, inputs: Arrays) -> Arrays:
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def encode(file: Path) -> tuple[Arrays, Arrays]:
    """The encoder's inputs, and what they give for the decoder's."""
    session = Oracle(file).session
    frames = np.arange(80 * 3000).reshape(1, 80, 3000)
    known = {"input_ids": np.arange(3, 300, 13)[None], "attention_mask": np.ones((1, 23))}
    inputs = {
        port.name: known.get(port.name, frames % 23 / 8 - frames % 7 / 2).astype(element_type(port))
        for port in session.get_inputs()
    }
    fixed = {f"encoder_{name}": array for name, array in inputs.items()}
    for name, array in run(session, inputs).items():
        is_hidden = name == "last_hidden_state"
        fixed["encoder_hidden_states" if is_hidden else name.replace("present", "past")] = array
    return inputs, fixed


def record(folder: Path, recording: Path) -> None:
    arrays: Arrays = {}
    fixed: Arrays = {}
    file, schedule = folder / "model.onnx", SCHEDULE
    for encoder in folder.glob("encoder*.onnx"):
        arrays, fixed = encode(encoder)
        file, schedule = folder / encoder.name.replace("en", "de"), SCHEDULE_AFTER_ENCODER
    session = Oracle(file).session
    generator = np.random.default_rng(0)
    for index, (pieces, count) in enumerate(schedule):
        sequence, ends = Sequence(session, folder, fixed), []
        logits: list[Array] = []
        for step in range(len(pieces) + count):
            if step < len(pieces):
                tokens = generator.integers(3, 320, pieces[step]).tolist()
            else:
                tokens = [int(logits[-1].argmax())]
            logits.append(sequence.feed(tokens))
            ends.append(len(sequence.tokens))
        arrays[f"tokens_{index}"] = np.array(sequence.tokens, np.uint32)
        arrays[f"ends_{index}"] = np.array(ends, np.uint32)
        arrays[f"logits_{index}"] = np.array(logits)
    recording.mkdir()
    for name, array in arrays.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(array), recording / f"{name}.pb")
