"""The operators that ONNX Runtime's optimizer and quantizer write, named `com.microsoft::TYPE`."""
