"""The one form of a program, with its interpreter, its verifier, its printed form and its folding."""
