"""The product as a user gets it."""

import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.support.process import ROOT


@pytest.mark.network
@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    def python(*arguments, **options):
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, **options)

    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=litter)
    python("-m", "build", "--outdir", "dist", "source")
    (wheel,) = (tmp_path / "dist").glob("*-cp311-abi3-*.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    assert {"ndlayout/py.typed", "ndlayout/include/ndlayout/view.h"} <= shipped
    python("-m", "pip", "install", "--no-deps", "--target", "site", wheel)

    logical = np.arange(90_000.0).reshape(300, 300)
    np.save(tmp_path / "a.npy", logical)
    environment = {**os.environ, "PYTHONPATH": "site"}
    python("-c", "import ndlayout; assert '/site/' in ndlayout.__file__", env=environment)
    python("site/bin/ndlayout", "convert", "a.npy", "b.npy", "--to", "ba", env=environment)
    assert np.array_equal(np.load(tmp_path / "b.npy"), logical.T)


def test_the_demo_checks_its_four_conversions():
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], text=True)
    assert output.count("same") == 4


@pytest.mark.slow
def test_the_detection_example_agrees_with_numpy():
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "detect.py"], text=True)
    assert output.startswith("30 boxes") and output.count("µs") == 2
