"""Operands to and from other libraries: one module for each protocol or peer."""
