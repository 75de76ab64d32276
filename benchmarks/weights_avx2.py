"""GGUF's types with ndlayout held to AVX2. GGML_LIBRARY must be too."""

from . import weights

ENVIRONMENT = {"NDLAYOUT_CPU": "haswell"}
TIMING, contenders, markdown = weights.TIMING, weights.contenders, weights.markdown
CASES = [case for case in weights.CASES if case.scheme.startswith("gguf")]
