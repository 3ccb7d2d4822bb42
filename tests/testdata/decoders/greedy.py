"""Greedy decoding with onnxruntime."""

from collections.abc import Iterator

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from testdata.data_sets import Array, Arrays


def step_inputs(names: set[str], tokens: list[int], past: int) -> Arrays:
    """All but the cache of what a model with these inputs takes."""
    total = past + len(tokens)
    known = {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total, dtype=np.int64)[None],
        "use_cache_branch": np.array([past > 0]),
    }
    return {name: array for name, array in known.items() if name in names}


def zero_caches(session: onnxruntime.InferenceSession, length: int) -> Arrays:
    """For a batch of one."""

    def zeros(port: onnxruntime.NodeArg) -> Array:
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        shape[-2] = length
        return np.zeros(shape, np.float16 if "float16" in port.type else np.float32)

    return {port.name: zeros(port) for port in session.get_inputs() if port.name.startswith("past")}


def all_logits(session: onnxruntime.InferenceSession, tokens: list[int]) -> Array:
    """The logits after each of the tokens, from one run with no past."""
    inputs = step_inputs({port.name for port in session.get_inputs()}, tokens, 0)
    logits: Array = session.run(["logits"], inputs | zero_caches(session, 0))[0][0]
    return logits


class Greedy:
    """Decodes with the cache bound where onnxruntime leaves it, so that it is never copied."""

    def __init__(
        self, session: onnxruntime.InferenceSession, device: str = "cpu", capacity: int = 0
    ) -> None:
        """With a capacity, past and present share one buffer, as GroupQueryAttention allows."""
        self.session, self.device, self.capacity = session, device, capacity
        self.start = {
            name: OrtValue.ortvalue_from_numpy(array)
            for name, array in zero_caches(session, capacity).items()
        }
        self.names = {port.name for port in session.get_inputs()}
        self.presents = [port.name for port in session.get_outputs() if port.name != "logits"]

    def logits(self, prompt: list[int]) -> Iterator[Array]:
        """Those of each next token, for ever."""
        binding = self.session.io_binding()
        caches, tokens, past = list(self.start.values()), prompt, 0
        binding.bind_output("logits")
        while True:
            for name, array in step_inputs(self.names, tokens, past).items():
                binding.bind_cpu_input(name, array)
            if past == 0 or not self.capacity:
                for name, present, cache in zip(self.start, self.presents, caches, strict=True):
                    binding.bind_ortvalue_input(name, cache)
                    if self.capacity:
                        binding.bind_ortvalue_output(present, cache)
                    else:
                        binding.bind_output(present, self.device)
            # An output that stayed bound would have to keep its shape.
            binding.bind_output("logits")
            self.session.run_with_iobinding(binding)
            outputs = binding.get_outputs_as_ortvaluevector()
            if not self.capacity:
                caches = binding.get_outputs()[1:]
            last: Array = outputs[0].numpy()[0, -1].astype(np.float32)
            yield last
            tokens, past = [int(last.argmax())], past + len(tokens)

    def tokens(self, prompt: list[int], count: int) -> list[int]:
        return [
            int(last.argmax()) for _, last in zip(range(count), self.logits(prompt), strict=False)
        ]
