"""The NumPy back end: it defines the right answer, and serves where a kernel cannot pay.

It shares nothing with the planner. Blocked operands are read and written through their offsets.
"""

from .interpreter import Interpreter

__all__ = ["Interpreter"]
