"""Vector kernels for float32, written in Python that LLVM compiles for this processor."""
