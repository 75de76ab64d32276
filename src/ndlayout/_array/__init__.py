"""The Array, and the functions on it."""

# The Array's operators call functions that make Arrays. That cycle resolves only from this end.
from . import array as array
