"""The processors suite with ndlayout and PyTorch held to AVX2."""

from . import processors

ENVIRONMENT = {"NDLAYOUT_CPU": "haswell", "ATEN_CPU_CAPABILITY": "avx2"}
CASES, measure, markdown = processors.CASES, processors.measure, processors.markdown
