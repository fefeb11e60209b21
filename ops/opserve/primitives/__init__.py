"""The primitives, named `np::NAME`: what NumPy code is recorded as. They have NumPy's dtypes and 0-d arrays.

Stored graphs may hold them, so a name and its kwargs stay for good. `Concat` and `transpose` serve too.
The gradient of a complex value is that of its real part, plus i times that of its imaginary part.
"""
