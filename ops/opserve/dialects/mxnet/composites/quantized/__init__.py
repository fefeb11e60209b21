"""MXNet's int8 and oneDNN-fused operators, written over the float32 layers."""
