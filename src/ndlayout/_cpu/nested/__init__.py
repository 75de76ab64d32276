"""Kernels for nested reductions, as in softmax and norms, along rows that are contiguous."""
