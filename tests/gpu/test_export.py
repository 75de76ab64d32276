"""Exported PTX and its header, and `Layout.to_c`'s header, as a C or CUDA program uses them."""

import ctypes
import subprocess

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._cuda import driver
from ndlayout._cuda.device import Kernel, device
from tests.support import generate
from tests.support.arrays import assert_holds, dirty
from tests.support.command import run
from tests.support.gpu import assembled, fetched, toolkit
from tests.support.peers import CC

TRIPLE = "nvptx64-nvidia-cuda"
BIAS = np.arange(20, dtype="f4")[:, None, None]
CASES = {
    "pack": ([((2, 20, 9, 8), "abcd", "f4")], lambda x: x.astype("f2"), "aBcd16b"),
    "fused": (
        [((2, 20, 9, 8), "acdb", "f4"), ((2, 20, 9, 8), "aBcd8b", "f4")],
        lambda x, y: (x * 0.5 + BIAS + y, x > y),
        "abcd",
    ),
    "rows": ([((2, 20, 9, 8), "abcd", "f4")], lambda x: x - x.max(1, keepdims=True), "acdb"),
    "shares": ([((3, 70_001), "ab", "i4")], lambda x: x.sum(1, keepdims=True), "ab"),
    "stepped": ([((2, 700, 5), "aBc16b", "i2")], lambda x: x[:, ::3] + 1, "aBc5b"),
}


def _library(header, name, count, folder, simulator):
    """A caller of the header's function, on the legacy stream. Warnings are errors, in C++ too."""
    include = toolkit("cuda_runtime", "include/cuda.h").parent
    pointers = ", ".join(f"p[{number}]" for number in range(count))
    (folder / "call.c").write_text(
        f'#include "{header}"\n'
        f"int call(CUmodule m, CUdeviceptr *p)\n"
        f"{{ return {name}(m, CU_STREAM_LEGACY, {pointers}); }}"
    )
    flags = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-isystem", include]
    subprocess.run(["c++", "-xc++", *flags, "-fsyntax-only", "call.c"], cwd=folder, check=True)
    subprocess.run([CC, *flags, "-shared", "-fPIC", "call.c", "-ocall.so"], cwd=folder, check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(folder / "call.so"))


def _module(ptx):
    with device(0):
        return driver.call("cuModuleLoadData", ptx + b"\0")


def _address(x):
    return x.storage.__cuda_array_interface__["data"][0]


@pytest.mark.parametrize("name", CASES)
def test_the_header_launches_the_ptx(gpu, tmp_path, name):
    if gpu:
        gpu.aligned = True
    rng, (given, function, tag) = np.random.default_rng(0), CASES[name]
    plain = [generate.values(rng, shape, dtype) for shape, _, dtype in given]
    examples = [dirty(values, own) for values, (_, own, _) in zip(plain, given)]
    files = nl.export(tmp_path / name, *examples, function=function, layout=tag, target=TRIPLE)
    assert [file.name for file in files] == [f"{name}.ptx", f"{name}.h"]
    assembled(files.object_file.read_text(), 87, tmp_path)

    with np.errstate(all="ignore"):
        expected = function(*plain)
    expected = expected if type(expected) is tuple else (expected,)
    results = [dirty(np.zeros_like(own), tag).to_device("cuda") for own in expected]
    arrays = [*results, *(example.to_device("cuda") for example in examples)]
    pointers = (ctypes.c_uint64 * len(arrays))(*map(_address, arrays))
    library = _library(files.header, name, len(arrays), tmp_path, gpu)
    module = ctypes.c_void_p(int(_module(files.object_file.read_bytes())))
    with device(0):
        assert library.call(module, pointers) == 0
        pointers[0] += 4
        assert library.call(module, pointers) == 1  # CUDA_ERROR_INVALID_VALUE
    for result, wanted in zip(results, expected):
        assert_holds(fetched(result), wanted)


def test_a_wrong_scale_returns_an_error_and_writes_nothing(gpu, tmp_path):
    def function(x, scales):
        return nl.quantize(x, scales, axis=0)

    if gpu:
        gpu.aligned = True
    x, scales = np.arange(24, dtype="f4").reshape(3, 8), np.float32([1, 0.5, 0.25])
    files = nl.export(tmp_path / "codes", x, scales, function=function, target=TRIPLE)
    library = _library(files.header, "codes", 3, tmp_path, gpu)
    module = ctypes.c_void_p(int(_module(files.object_file.read_bytes())))
    for last, status in (0, 1), (np.nan, 1), (0.25, 0):
        scales[-1], out = last, np.full(x.shape, 99, "i1")
        arrays = [nl.asarray(values, device="cuda") for values in (out, x, scales)]
        with device(0):
            assert library.call(module, (ctypes.c_uint64 * 3)(*map(_address, arrays))) == status
        assert_holds(fetched(arrays[0]), out if status else (x / scales[:, None]).astype("i1"))


def test_the_command_needs_no_gpu(tmp_path):
    options = "--shape 1,3,8,8 --from nhwc --from-dtype uint8 --to nchw --dtype f16 --cpu sm_87"
    run(["export", str(tmp_path / "planes.ptx"), "--target", TRIPLE, *options.split()])
    assert ".target sm_87" in (tmp_path / "planes.ptx").read_text()
    assert "CUresult planes(CUmodule module" in (tmp_path / "planes.h").read_text()


def test_refusals(tmp_path):
    x = nl.ones((4, 4))
    with pytest.raises(ValueError, match=r"'sm_12' is not a GPU.* sm_87"):
        nl.export(tmp_path / "f", x, target=TRIPLE, cpu="sm_12")
    with pytest.raises(TypeError, match="no kernel for arctan"):
        nl.export(tmp_path / "f", x, function=np.arctan, target=TRIPLE)
    assert not list(tmp_path.iterdir())


def test_a_layouts_header_on_the_device(gpu):
    if gpu:
        pytest.skip("it needs a real GPU")
    from cuda.bindings import nvrtc

    layout = nl.Layout("nChw16c", (2, 20, 7, 7))
    source = "typedef long long int64_t;\n#define INT64_C(n) n##LL\n" + layout.to_c("act")
    source += """
        struct Words { int64_t *out; };
        extern "C" __global__ void offsets(Words words) {
            int i = blockIdx.x;
            words.out[i] = act_offset(i / 980, i / 49 % 20, i / 7 % 7, i % 7);
        }"""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"act.cu", 1, [b""], [b"stdint.h"])
    assert not nvrtc.nvrtcCompileProgram(program, 0, [])[0]
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    offsets = nl.zeros(layout.shape, dtype="i8", device="cuda")
    kernel = Kernel(device(0), "offsets", ptx)
    with device(0):
        arguments = (_address(offsets),), (ctypes.c_void_p,)
        driver.call("cuLaunchKernel", kernel.function, layout.size, *[1] * 5, 0, 1, arguments, 0)
    assert np.array_equal(offsets.to_device("cpu"), layout.offsets())
