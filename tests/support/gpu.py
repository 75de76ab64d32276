"""Arrays on a GPU, real or simulated, in hostile memory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import ndlayout as nl
from ndlayout import _core

from .arrays import JUNK, placed

REAL = os.environ.get("NDLAYOUT_TEST_GPU") == "1"


def described(address, nbytes, **more):
    """Bytes of device memory, as another library would offer them."""
    interface = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, False)}
    return SimpleNamespace(__cuda_array_interface__=interface | more)


def mirrored(simulator, rng, x):
    """A host array's span on the GPU, junk and all: at guard pages, or at an odd address."""
    span = x.storage
    if simulator and span.size:
        buffer = placed(rng, span.size)
        buffer[:] = span
        producer = described(simulator.adopt(buffer), span.size)
        producer.freed = _Forget(simulator, producer.__cuda_array_interface__["data"][0])
        return _core.view(nl.asarray(producer), 0, x._type, 0)
    by = int(rng.choice([0, 0, 0, rng.integers(16)]))
    padded = np.concatenate([np.full(by, JUNK, np.uint8), span])
    return _core.view(nl.asarray(padded, device="cuda"), by, x._type, 0)


def fetched(x):
    """A device array's span on the host, junk and all."""
    assert x.device.startswith("cuda")
    return _core.view(x.storage.to_device("cpu"), 0, x._type, 0)


def layer_norm(x, gain, bias):
    wide = x.astype("f8" if x.dtype == "f8" else "f4")
    centred = wide - wide.mean(-1, keepdims=True)
    scale = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return (centred * scale * gain + bias).astype(x.dtype)


def toolkit(wheel, path):
    """A file of one of NVIDIA's wheels, or else of the machine's CUDA toolkit."""
    roots = [Path(folder, "nvidia", wheel) for folder in sys.path]
    roots.append(Path(shutil.which("ptxas") or "/usr/bin/ptxas").resolve().parents[1])
    return next(root / path for root in roots if (root / path).exists())


def known_to_ptxas(*architectures):
    """The wheel's knows them all. Without it, a toolkit from CUDA 13 on starts at sm_75."""
    usage = subprocess.check_output([toolkit("cuda_nvcc", "bin/ptxas"), "--help"], text=True)
    known = [number for number in architectures if f"'sm_{number}'" in usage]
    assert known, usage
    return known


def assembled(ptx, architecture, folder):
    """What NVIDIA's assembler says of it."""
    (folder / "k.ptx").write_text(ptx.partition("// IR")[0])
    command = [toolkit("cuda_nvcc", "bin/ptxas"), "-v", f"-arch=sm_{architecture}", "k.ptx"]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


class _Forget:
    def __init__(self, simulator, address):
        self.simulator, self.address = simulator, address

    def __del__(self):
        self.simulator.cuMemFree(self.address)
