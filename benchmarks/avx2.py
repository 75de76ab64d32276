"""The conversion suite with ndlayout, oneDNN and PyTorch held to AVX2."""

from pathlib import Path

from . import conversions

ENVIRONMENT = {
    "NDLAYOUT_CPU": "haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    # Its cache does not tell instruction sets apart.
    "TORCHINDUCTOR_CACHE_DIR": str(Path(__file__).parents[1] / "build" / "inductor-avx2"),
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
CASES, contenders = conversions.CASES, conversions.contenders
