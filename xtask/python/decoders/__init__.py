"""Language models with a cache: writing them as ONNX files, and decoding with onnxruntime."""
