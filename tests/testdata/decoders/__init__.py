"""Language models with a KV cache: writing them as ONNX files, and decoding with onnxruntime."""
