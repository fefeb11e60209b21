"""The fused recurrent layer: its weights, its cells, and the operator that runs them."""
