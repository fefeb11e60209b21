"""CUDA kernels for float32, as source text that NVRTC compiles. Tensors are dense, in C order."""
