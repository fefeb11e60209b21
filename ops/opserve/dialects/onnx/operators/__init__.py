"""ONNX's standard operators, named `onnx::TYPE`, a module per family. Each is a few lines of NumPy."""
