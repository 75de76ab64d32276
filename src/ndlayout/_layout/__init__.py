"""Layouts, formats and views: pure functions of integers."""

from .errors import LayoutError
from .layout import Layout, LayoutLike

__all__ = ["Layout", "LayoutError", "LayoutLike"]
