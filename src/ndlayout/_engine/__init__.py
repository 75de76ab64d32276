"""Runs expressions on operands: plan, generate code, compile, launch."""
