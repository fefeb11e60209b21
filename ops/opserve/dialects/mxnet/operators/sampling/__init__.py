"""Operators that read an image at other places than its pixels: resizing, warping, region pooling."""
