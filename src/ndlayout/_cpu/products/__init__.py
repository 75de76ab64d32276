"""Kernels for a "dot" node. Each lane of a vector is a row of the weight."""
