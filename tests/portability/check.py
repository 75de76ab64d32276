"""Builds the sdist and one wheel, and tries both on each Python named. It downloads packages.

The first Python also gets the oldest dependencies that the metadata admits, and runs the tests
of the core. Zig compiles the C core for other systems.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORE_TESTS = ["array", "interop/test_buffer.py", "interop/test_pickling.py", "test_nd4j.py"]
CORE_TESTS += ["files", "cli", "layout", "engine", "compute"]
OTHER_SYSTEMS = {  # Zig's name for each, and pip's
    "x86_64-linux-musl": "musllinux_1_2_x86_64",
    "aarch64-linux-musl": "musllinux_1_2_aarch64",
    "aarch64-macos.12.0": "macosx_14_0_arm64",
}


def run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True)


def environment(python, folder, *requirements):
    run(python, "-m", "venv", folder)
    install(folder / "bin" / "python", *requirements)
    return folder / "bin" / "python"


def install(python, *arguments):
    run(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments)


def smoke_test(python, what):
    print(f"{what}: ", end="", flush=True)
    os.environ["NDLAYOUT_CACHE_DIR"] = str(python.parents[1] / f"kernels of {what}")
    run(python, "-I", "-W", "error", Path(__file__).with_name("smoke.py"))


def compile_elsewhere(tools, source):
    """With each system's C and NumPy headers, but this one's Python headers. Nothing is run."""
    for system, tag in OTHER_SYSTEMS.items():
        site = source.parent / tag
        install(tools, "--target", site, "--platform", tag, "--only-binary=:all:", "numpy")
        flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-c", "-DPy_LIMITED_API=0x030B0000"]
        flags += [f"-I{sysconfig.get_path('include')}", "-isystem", site / "numpy/_core/include"]
        for path in sorted(source.glob("csrc/*.c")):
            run(tools, "-m", "ziglang", "cc", "-target", system, *flags, path, cwd=source)
        print(f"the C core compiles for {system}", flush=True)


def main(pythons, work):
    source = work / "source"
    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__")
    shutil.copytree(ROOT, source, ignore=litter)
    tools = environment(pythons[0], work / "tools", "build", "ziglang")
    run(tools, "-m", "build", "--quiet", "--outdir", work, source)
    (wheel,), (sdist,) = work.glob("*-cp311-abi3-*.whl"), work.glob("*.tar.gz")
    compile_elsewhere(tools, source)

    for number, base in enumerate(pythons):
        python = environment(base, work / f"newest-{number}", wheel)
        smoke_test(python, "the wheel")
        install(python, "--force-reinstall", "--no-deps", "--no-cache-dir", sdist)
        smoke_test(python, "the sdist")

    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    oldest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    python = environment(pythons[0], work / "oldest", f"{wheel}[test-wheel]", *oldest)
    smoke_test(python, " ".join(oldest))
    tests = [f"tests/{name}" for name in CORE_TESTS]
    run(python, "-m", "pytest", "-q", "-n", "auto", "-m", "not network", *tests, cwd=source)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:], Path(folder))
