"""The private modules of ONNX Runtime that packages import from."""
