"""Real clients of onnxruntime's C library, run under that library and under Tachylite's."""
