"""Loops and branches as one function of machine code, with all the small steps inside them."""
