"""Compiles, caches and launches kernels; owns memory and threads."""
