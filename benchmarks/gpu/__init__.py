"""The GPU beside a device-to-device copy and PyTorch: python -m benchmarks.gpu [REGEX]

Each section is a module that lists its `CASES`. A case's set-up returns a `Trial`, whose contenders
are checked and then timed.
"""
