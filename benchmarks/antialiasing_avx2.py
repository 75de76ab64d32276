"""The antialiasing suite with ndlayout and PyTorch held to AVX2."""

from . import antialiasing

ENVIRONMENT = {"NDLAYOUT_CPU": "haswell", "ATEN_CPU_CAPABILITY": "avx2"}
CASES, contenders = antialiasing.CASES, antialiasing.contenders
