"""The norms suite with all contenders held to AVX2."""

from . import avx2, norms

ENVIRONMENT, CASES, contenders = avx2.ENVIRONMENT, norms.CASES, norms.contenders
