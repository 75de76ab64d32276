"""Finds out why a dump disagrees with a reference: where it differs, and what layout it has."""

from .comparing import compare
from .guessing import guess_layout

__all__ = ["compare", "guess_layout"]
