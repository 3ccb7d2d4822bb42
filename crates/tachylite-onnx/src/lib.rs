//! Tachylite's ONNX importer.
