"""SciPy in terms of NumPy's functions. A module is imported when traced code first calls its namesake's."""
