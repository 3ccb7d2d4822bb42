"""The engines that Tachylite is compared with, each set up as its users would for speed."""

import subprocess
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from benchmarks.harness.engines import Bound, Peer
from testdata.data_sets import Array, Arrays
from testdata.zoo import MODELS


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
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = onnx.load(subject.file)
    if subject.precision == "f16":
        model = convert_float_to_float16(model, keep_io_types=True)
        # The converter appends the casts that it makes.
        OnnxModel.graph_topological_sort(model.graph)
    return webgpu_session(model)


def webgpu_session(model: onnx.ModelProto) -> OnnxRuntime:
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    provider = plugin.get_ep_name()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
    if not devices:
        raise RuntimeError("the WebGPU plugin found no device")
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices[:1], {})
    options.log_severity_level = 3

    # Left to itself, onnxruntime answers a failure of the GPU by running on the CPU.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    if provider not in session.get_providers():
        raise RuntimeError("the session does not use WebGPU")
    versions = f"{version('onnxruntime')} with WebGPU {version('onnxruntime-ep-webgpu')}"
    return OnnxRuntime(session, f"onnxruntime {versions}")


class OpenVino:
    """OpenVINO's CPU plugin, set for latency and compiled for each shape."""

    def __init__(self, subject: Subject) -> None:
        import openvino

        self.core = openvino.Core()
        self.subject = subject
        self.description = f"OpenVINO {version('openvino')}"

    def bind(self, inputs: Arrays) -> Bound:
        model = self.core.read_model(self.subject.file)
        model.reshape({name: list(array.shape) for name, array in inputs.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.subject.threads,
            # Its default is bf16 on processors that have it.
            "INFERENCE_PRECISION_HINT": self.subject.precision,
        }
        request = self.core.compile_model(model, "CPU", settings).create_infer_request()

        def run() -> list[Array]:
            return list(request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())

        return Bound(run, run)


class Ncnn:
    """ncnn on Vulkan in f16, on the network as its converter, pnnx, makes it for each shape."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.description = f"ncnn {version('ncnn')}"

    def bind(self, inputs: Arrays) -> Bound:
        import ncnn

        if ncnn.get_gpu_count() == 0:
            raise RuntimeError("ncnn finds no Vulkan device")
        network = ncnn.Net()
        network.opt.use_vulkan_compute = True
        with tempfile.TemporaryDirectory() as folder:
            stem = self._convert(inputs, Path(folder))
            if network.load_param(f"{stem}.param") or network.load_model(f"{stem}.bin"):
                raise RuntimeError("ncnn cannot load what pnnx made of the network")
        # ncnn has no 64-bit integers.
        narrow = [
            array.astype(np.int32) if array.dtype == np.int64 else array.copy()
            for array in inputs.values()
        ]

        def run() -> list[Array]:
            with network.create_extractor() as extractor:
                for position, array in enumerate(narrow):
                    extractor.input(f"in{position}", ncnn.Mat(array, batch_index=0))
                status, output = extractor.extract("out0")
            if status != 0:
                raise RuntimeError(f"ncnn failed with {status}")
            return [output.numpy(batch_index=0).copy()]

        return Bound(run, run)

    def _convert(self, inputs: Arrays, folder: Path) -> Path:
        import pnnx

        network = MODELS[self.subject.name].network(self.subject.seeded)
        example = tuple(torch.tensor(array) for array in inputs.values())
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(network, example, check_trace=False)  # type: ignore[no-untyped-call]
        traced.save(folder / "network.pt")
        shapes = ",".join(
            str(list(array.shape)).replace(" ", "") + ("i64" if array.dtype == np.int64 else "f32")
            for array in inputs.values()
        )
        command = [pnnx.EXEC_PATH, "network.pt", f"inputshape={shapes}"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return folder / "network.ncnn"


def describe_cuda() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} finds no CUDA device")
    cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    return f"PyTorch {torch.__version__} with cuDNN {cudnn} on {torch.cuda.get_device_name()}"


def capture(call: Callable[..., Tensor | tuple[Tensor, ...]], arguments: list[Tensor]) -> Bound:
    """A call as a CUDA graph. Its inputs and outputs stay on the device."""
    # Capture needs cuDNN's search for algorithms to be over, and on another stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for _ in range(3):
            call(*arguments)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = call(*arguments)

    # The graph reads the memory of the arguments and the weights, but does not keep it alive.
    def step(_kept: object = (call, arguments)) -> None:
        graph.replay()
        torch.cuda.synchronize()

    def outputs() -> list[Array]:
        step()
        tensors = output if isinstance(output, tuple) else (output,)
        return [tensor.float().cpu().numpy() for tensor in tensors]

    return Bound(step, outputs)


class CudaGraph:
    """PyTorch in f16, replayed from a CUDA graph."""

    def __init__(self, subject: Subject, compiled: bool = False) -> None:
        self.description = describe_cuda()
        torch.backends.cudnn.benchmark = True
        self.network = MODELS[subject.name].network(subject.seeded).half().cuda()
        for parameter in self.network.parameters():
            parameter.data = channels_last(parameter.data)
        self.call: Callable[..., Tensor | tuple[Tensor, ...]] = self.network
        if compiled:
            from torch._inductor import config

            # Freezing needs gradients off. Its pool of processes cannot be started from a daemon.
            torch.set_grad_enabled(False)
            config.freezing = True
            config.worker_start_method = "subprocess"
            self.call = torch.compile(self.network, dynamic=False)

    def bind(self, inputs: Arrays) -> Bound:
        return capture(self.call, [self._argument(name, array) for name, array in inputs.items()])

    @staticmethod
    def _argument(name: str, array: Array) -> Tensor:
        tensor = torch.tensor(array).cuda()
        if name == "attention_mask":
            # transformers reads a two-dimensional mask back to the host, which cannot be captured.
            return tensor[:, None, None, :].bool()
        tensor = tensor.half() if tensor.is_floating_point() else tensor
        return channels_last(tensor) if name == "pixels" else tensor


def channels_last(tensor: Tensor) -> Tensor:
    """Lays pictures, clips and filters out as cuDNN's tensor-core kernels want them."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats.get(tensor.ndim, torch.preserve_format))


@dataclass(frozen=True)
class Setup:
    """A peer, and the settings under which Tachylite does the same work."""

    title: str
    load: Callable[[Subject], Peer]
    target: str
    precision: str
    host_copies: bool = True
    cooperative_matrices: bool = True
    tune: bool = False

    def options(self) -> tuple[str, ...]:
        """Those of the `tachylite` command."""
        return (
            f"--target={self.target}",
            *([] if self.precision == "f32" else [f"--precision={self.precision}"]),
            f"--cooperative-matrices={'on' if self.cooperative_matrices else 'off'}",
            *(["--tune"] if self.tune else []),
        )

    def setting(self) -> str:
        parts = [f"{self.target} {self.precision}"]
        if self.target == "gpu":
            parts.append("host copies" if self.host_copies else "data on device")
        parts += [] if self.cooperative_matrices else ["no matrix units"]
        return ", ".join([*parts, "tuned"] if self.tune else parts)


SETUPS = {
    "onnxruntime": Setup("onnxruntime CPU", onnxruntime_cpu, "cpu", "f32"),
    "openvino": Setup("OpenVINO", OpenVino, "cpu", "f32"),
    "openvino-bf16": Setup("OpenVINO", OpenVino, "cpu", "bf16"),
    # Its CPU provider has no lower precision, so it runs the model in f32.
    "onnxruntime-bf16": Setup("onnxruntime CPU", onnxruntime_cpu, "cpu", "bf16"),
    "onnxruntime-f16": Setup("onnxruntime CPU", onnxruntime_cpu, "cpu", "f16"),
    "pytorch": Setup("PyTorch + CUDA graph", CudaGraph, "gpu", "f16", host_copies=False),
    "pytorch-tuned": Setup(
        "PyTorch + CUDA graph", CudaGraph, "gpu", "f16", host_copies=False, tune=True
    ),
    "torch-compile": Setup(
        "torch.compile + CUDA graph",
        partial(CudaGraph, compiled=True),
        "gpu",
        "f16",
        host_copies=False,
    ),
    "ncnn": Setup("ncnn Vulkan", Ncnn, "gpu", "f16"),
    "webgpu": Setup("onnxruntime WebGPU", onnxruntime_webgpu, "gpu", "f16"),
    "webgpu-f32": Setup("onnxruntime WebGPU", onnxruntime_webgpu, "gpu", "f32"),
    "webgpu-plain": Setup(
        "onnxruntime WebGPU", onnxruntime_webgpu, "gpu", "f16", cooperative_matrices=False
    ),
}
