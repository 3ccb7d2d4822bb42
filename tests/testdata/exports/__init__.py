"""Small language models from the real exporters, and what onnxruntime generates with them."""
