"""NDLAYOUT_CPU is refused unless this machine can run its code. A crash here kills the test."""

import platform

import numpy as np
import pytest

import ndlayout as nl

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="names x86 CPUs"
)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bdver2", "needs .*xop"),  # no CPU since 2016 has it
        ("i686", "not a CPU .* for x86_64"),
        ("help", "not a CPU"),
    ],
)
def test_refused(set_variable, jit, name, message):
    set_variable("NDLAYOUT_CPU", name)
    with pytest.raises(ValueError, match=f"NDLAYOUT_CPU='{name}'.* {message}"):
        nl.asarray(np.ones((3, 3))).to("F")


def test_the_first_64_bit_cpu(set_variable, jit):
    set_variable("NDLAYOUT_CPU", "x86-64")
    values = np.linspace(-9, 9, 100, dtype="f4")
    assert np.array_equal(nl.floor(nl.asarray(values)), np.floor(values))
