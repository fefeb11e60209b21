"""Those of MXNet's operators that are a few lines of NumPy, and are traced."""
