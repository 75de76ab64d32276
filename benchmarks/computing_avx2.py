"""The computing suite with all contenders held to AVX2."""

from . import avx2, computing

ENVIRONMENT, CASES, contenders = avx2.ENVIRONMENT, computing.CASES, computing.contenders
