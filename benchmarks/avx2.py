"""The conversion suite with everyone held to AVX2, beside oneDNN alone."""

from . import conversions, report

ENVIRONMENT = {"NDLAYOUT_CPU": "haswell", "ONEDNN_MAX_CPU_ISA": "AVX2"}
CASES = conversions.CASES


def contenders(case):
    calls = conversions.contenders(case)
    return {name: call for name, call in calls.items() if name not in ("PyTorch", "NumPy", "ncnn")}


def markdown(results):
    """Without AVX-512, oneDNN has only scalar code for 16-bit floats, which would flatter us."""
    cases = {
        name: times
        for name, times in results[1].items()
        if "oneDNN" in times and "float16" not in name
    }
    return report.markdown({1: cases})
