"""The conversion suite with ndlayout, oneDNN and PyTorch held to AVX2."""

from . import conversions

ENVIRONMENT = {
    "NDLAYOUT_CPU": "haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
CASES, contenders = conversions.CASES, conversions.contenders
