"""Kernels for nested reductions, as in softmax and norms. Vectors lie along rows, or across."""
