"""The built-in passes that know MXNet's or ONNX's operators."""
