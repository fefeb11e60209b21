"""What the built-in passes do with ONNX's nodes. Each rewrite leaves ONNX's, in the graph's operator set."""
