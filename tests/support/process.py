"""Runs code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_python(code, **environment):
    """What the code prints. It must exit with 0."""
    done = subprocess.run(
        [sys.executable, "-c", "import numpy as np, ndlayout as nl\n" + textwrap.dedent(code)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def lasting_threads():
    """This process's, on Linux. One that has just compiled a kernel may still be on its way out."""
    time.sleep(0.25)
    return set(os.listdir("/proc/self/task"))
