"""Fuzz targets. Each has SEEDS, WORDS, and a `check(data)` that raises on a finding."""
