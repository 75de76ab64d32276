"""The products with ndlayout, PyTorch and BLAS held to AVX2. GGML_LIBRARIES must be too."""

from . import products

ENVIRONMENT = {
    "NDLAYOUT_CPU": "haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
THREADED, measure, markdown = True, products.measure, products.markdown
CASES = [case for case in products.CASES if case.table in ("ggml", "peaks")]
