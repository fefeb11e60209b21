"""ONNX's operators, its files, and the rewrites that only its graphs need."""
