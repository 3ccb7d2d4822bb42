"""The smaller variants that publishers derive from an optimum export with onnxruntime's tools.

They have the names that the Hub's `onnx` folders use. Each rewrites a file in place.
"""

from collections.abc import Callable
from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.onnx_model import OnnxModel


def fp16(file: Path) -> None:
    """Inputs and outputs stay in f32, the KV cache included."""
    model = OnnxModel(onnx.load(file))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(file))


def int8(file: Path) -> None:
    quantize_dynamic(file, file)


def q4(file: Path) -> None:
    quantiser = MatMulNBitsQuantizer(onnx.load(file), block_size=32, is_symmetric=True)
    quantiser.process()
    quantiser.model.save_model_to_file(str(file))


def q4f16(file: Path) -> None:
    q4(file)
    fp16(file)


def bnb4(file: Path) -> None:
    quantiser = MatMulBnb4Quantizer(onnx.load(file), MatMulBnb4Quantizer.NF4, block_size=64)
    quantiser.process()
    quantiser.model.save_model_to_file(str(file))


CONVERSIONS: dict[str, Callable[[Path], None]] = {
    convert.__name__: convert for convert in (fp16, int8, q4, q4f16, bnb4)
}
