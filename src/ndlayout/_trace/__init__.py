"""From NumPy's operations on symbolic values to passes of the engine.

Every computing call is traced, `x + y` just as a fused function. The result is a Program.
"""
