"""The operators of `mx.np` and `mx.npx`. They have NumPy's shapes, and MXNet's dtypes."""
