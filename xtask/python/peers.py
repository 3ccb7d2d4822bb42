"""The engines that Tachylite is compared with, each set up as its users would for speed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

from data_sets import Array, Arrays
from engines import Bound, Peer
from zoo import MODELS


@dataclass(frozen=True)
class Subject:
    """The model that a peer is to load, and how."""

    name: str
    file: Path
    seeded: bool
    precision: str
    threads: int


@dataclass(frozen=True)
class OnnxRuntime:
    """A session that takes and returns host arrays."""

    session: onnxruntime.InferenceSession
    description: str

    def bind(self, inputs: Arrays) -> Bound:
        def run() -> list[Array]:
            return list(self.session.run(None, inputs))

        return Bound(run, run)


def onnxruntime_cpu(subject: Subject) -> Peer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = subject.threads
    session = onnxruntime.InferenceSession(subject.file, options, ["CPUExecutionProvider"])
    return OnnxRuntime(session, f"onnxruntime {version('onnxruntime')}")


def onnxruntime_webgpu(subject: Subject) -> Peer:
    import onnxruntime_ep_webgpu as plugin
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    provider = plugin.get_ep_name()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
    if not devices:
        raise RuntimeError("the WebGPU plugin found no device")
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices[:1], {})
    options.log_severity_level = 3

    model = onnx.load(subject.file)
    if subject.precision == "f16":
        model = convert_float_to_float16(model, keep_io_types=True)
        # The converter appends the casts that it makes.
        OnnxModel.graph_topological_sort(model.graph)
    # Left to itself, onnxruntime answers a failure of the GPU by running on the CPU.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    if provider not in session.get_providers():
        raise RuntimeError("the session does not use WebGPU")
    versions = f"{version('onnxruntime')} with WebGPU {version('onnxruntime-ep-webgpu')}"
    return OnnxRuntime(session, f"onnxruntime {versions}")


class CudaGraph:
    """PyTorch in f16, replayed from a CUDA graph. Inputs and outputs stay on the device."""

    def __init__(self, subject: Subject) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} finds no CUDA device")
        torch.backends.cudnn.benchmark = True
        self.description = f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"
        self.network = MODELS[subject.name].network(subject.seeded).half().cuda()
        for parameter in self.network.parameters():
            parameter.data = channels_last(parameter.data)

    def bind(self, inputs: Arrays) -> Bound:
        arguments = [self._argument(name, array) for name, array in inputs.items()]
        # Capture needs cuDNN's search for algorithms to be over, and on another stream.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            for _ in range(3):
                self.network(*arguments)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = self.network(*arguments)

        # The graph reads the arguments' memory but does not keep it alive.
        def step(_arguments: list[Tensor] = arguments) -> None:
            graph.replay()
            torch.cuda.synchronize()

        def outputs() -> list[Array]:
            step()
            return [output.float().cpu().numpy()]

        return Bound(step, outputs)

    @staticmethod
    def _argument(name: str, array: Array) -> Tensor:
        tensor = torch.tensor(array).cuda()
        if name == "attention_mask":
            # transformers reads a two-dimensional mask back to the host, which cannot be captured.
            return tensor[:, None, None, :].bool()
        return channels_last(tensor.half()) if tensor.is_floating_point() else tensor


def channels_last(tensor: Tensor) -> Tensor:
    """Lays pictures, clips and filters out as cuDNN's tensor-core kernels want them."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats.get(tensor.ndim, torch.preserve_format))


@dataclass(frozen=True)
class Match:
    """A peer, and the settings under which Tachylite does the same work."""

    title: str
    load: Callable[[Subject], Peer]
    target: str
    precision: str
    host_copies: bool = True


MATCHES = {
    "onnxruntime": Match("onnxruntime CPU", onnxruntime_cpu, "cpu", "f32"),
    "pytorch": Match("PyTorch + CUDA graph", CudaGraph, "gpu", "f16", host_copies=False),
    "webgpu": Match("onnxruntime WebGPU", onnxruntime_webgpu, "gpu", "f16"),
    "webgpu-f32": Match("onnxruntime WebGPU", onnxruntime_webgpu, "gpu", "f32"),
}
