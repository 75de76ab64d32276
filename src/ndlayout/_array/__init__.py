"""The Array, and the functions that make and convert it."""
