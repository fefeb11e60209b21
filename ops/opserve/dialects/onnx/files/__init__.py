"""ONNX files. Importing a module of this folder imports `onnx`, so that is done only once it is needed."""
