"""Each vendor format against its own definition, written out with NumPy."""

import re

import ncnn
import numpy as np
import pytest

import ndlayout as nl
from ndlayout._layout.vendors import VENDORS


def pad(a, axis, multiple):
    widths = [(0, 0)] * a.ndim
    widths[axis] = (0, -a.shape[axis] % multiple)
    return np.pad(a, widths)


def split(a, axis, size):
    a, axis = pad(a, axis, size), axis % a.ndim
    return a.reshape(*a.shape[:axis], -1, size, *a.shape[axis + 1 :])


def vectorised(size, axis=-3):
    return lambda a: np.moveaxis(split(a, axis, size), axis, -1)


def channels_last(multiple, axis=-3):
    return lambda a: pad(np.moveaxis(a, axis, -1), -1, multiple)


def dla_hwc4(lanes, row_bytes):
    def definition(a):
        pixels = channels_last(lanes)(a)
        return pad(pixels.reshape(*pixels.shape[:-2], -1), -1, row_bytes // a.itemsize)

    return definition


def fractal_z(c0):
    return lambda a: split(split(a, 1, c0), 0, 16).transpose(2, 4, 5, 0, 1, 3)


def fractal_nz(c0):
    return lambda a: np.moveaxis(split(split(a, -1, c0), -3, 16), -2, -4)


def xla(fastest_first, *tiles):
    def definition(a):
        a = a.transpose(fastest_first[::-1])
        for tile in tiles:
            first = a.ndim - len(tile)
            for number, size in enumerate(tile):
                a = np.moveaxis(split(a, first + number, size), first + number + 1, -1)
        return a

    return definition


IMAGE, VOLUME = (2, 37, 3, 5), (2, 37, 2, 3, 5)
DEFINITIONS = [
    ("tensorrt:LINEAR", IMAGE, "i2", lambda a: a),
    *((f"tensorrt:CHW{n}", IMAGE, "i2", vectorised(n)) for n in (2, 4, 16, 32)),
    ("tensorrt:CHW4", (5, 3, 3), "i1", vectorised(4)),
    ("tensorrt:chw32", (2, 3, 5, 3, 3), "i1", vectorised(32)),
    ("tensorrt:CDHW32", VOLUME, "i2", vectorised(32, -4)),
    *((f"tensorrt:HWC{n or ''}", IMAGE, "i2", channels_last(n or 1)) for n in (0, 8, 16)),
    *((f"tensorrt:DHWC{n or ''}", VOLUME, "i2", channels_last(n or 1, -4)) for n in (0, 8)),
    ("tensorrt:DLA_LINEAR", IMAGE, "i2", lambda a: pad(a, -1, 32)),
    ("tensorrt:DLA_LINEAR", IMAGE, "i1", lambda a: pad(a, -1, 64)),
    ("tensorrt:DLA_HWC4", (2, 3, 3, 9), "i2", dla_hwc4(4, 64)),
    ("tensorrt:DLA_HWC4", (2, 1, 3, 9), "i1", dla_hwc4(1, 64)),
    ("tensorrt:DLA_HWC4,row=32", (2, 4, 3, 9), "i1", dla_hwc4(4, 32)),
    ("mnn:NC4HW4", IMAGE, "i4", lambda a: split(a, 1, 4).transpose(1, 0, 3, 4, 2)),
    ("mnn:NC4HW4,pack=16", (2, 37, 5), "i4", lambda a: split(a, 1, 16).transpose(1, 0, 3, 2)),
    ("rknn:NC1HWC2,c2=8", IMAGE, "i1", vectorised(8)),
    ("rknn:NC1HWC2,c2=16,pad=w:8", IMAGE, "i1", lambda a: vectorised(16)(pad(a, 3, 8))),
    ("ascend:NC1HWC0", IMAGE, "i2", vectorised(16)),
    ("ascend:NC1HWC0", IMAGE, "i1", vectorised(32)),
    ("ascend:NC1HWC0,c0=8", IMAGE, "i4", vectorised(8)),
    ("ascend:FRACTAL_Z", (20, 37, 3, 2), "i2", fractal_z(16)),
    ("ascend:FRACTAL_Z", (20, 37, 3, 2), "i1", fractal_z(32)),
    ("ascend:FRACTAL_NZ", (20, 37), "i2", fractal_nz(16)),
    ("ascend:FRACTAL_NZ", (2, 3, 20, 37), "i1", fractal_nz(32)),
    ("xla:{0,2,1}", (2, 3, 5), "i4", xla([0, 2, 1])),
    ("xla:{1,0:T(8,128)}", (11, 130), "i4", xla([1, 0], (8, 128))),
    ("xla:{1,0:T(8,128)(2,1)}", (11, 130), "i2", xla([1, 0], (8, 128), (2, 1))),
    ("xla:{0,2,1:T(4,8)(2,2)S(1)}", (9, 3, 5), "i2", xla([0, 2, 1], (4, 8), (2, 2))),
    ("xla:{0:T(1024)(128)(2,1)}", (1500,), "i2", xla([0], (1024,), (128,), (2, 1))),
    ("tvm:NCHW16c", IMAGE, "i4", vectorised(16)),
    ("tvm:N4cCHW", IMAGE, "i4", lambda a: split(a, 1, 4).swapaxes(1, 2)),
]


@pytest.mark.parametrize(("format", "shape", "dtype", "definition"), DEFINITIONS)
def test_storage_is_as_defined(engine, format, shape, dtype, definition):
    logical = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, shape, dtype)
    x = nl.asarray(logical).to(format)
    assert x.storage.tobytes() == definition(logical).tobytes()
    assert nl.Layout(x.layout.format, shape, dtype) == x.layout


def test_every_row_is_checked():
    checked = {format.partition(",")[0] for format, *_ in DEFINITIONS} | {"ncnn", "ncnn:batch"}
    assert {vendor.name for vendor in VENDORS} <= checked


def mat_storage(mat, dtype):
    """All of a Mat's memory. Its binding can show only unpacked ones."""
    flat = ncnn.Mat(mat)
    count = mat.total() * mat.elempack
    flat.dims, flat.w, flat.h, flat.d, flat.c, flat.cstep = 1, count, 1, 1, 1, count
    flat.elemsize, flat.elempack = np.dtype(dtype).itemsize, 1
    return flat.numpy().view(dtype)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize("pack", [1, 4, 8, 16])
@pytest.mark.parametrize("inner", [(), (5,), (3, 3), (4, 4), (2, 3, 5)])
def test_ncnn_is_what_the_real_ncnn_makes(inner, pack, dtype):
    shape = (3 * pack, *inner)
    logical = np.random.default_rng(0).integers(-128, 128, shape).astype(dtype)
    plain = ncnn.Mat(shape[::-1], elemsize=logical.itemsize)
    plain.numpy()[...] = logical
    packed = ncnn.Mat()
    ncnn.convert_packing(plain, packed, pack)
    assert packed.elempack == pack
    ours = nl.from_physical(mat_storage(packed, dtype), f"ncnn:pack{pack}", shape)
    assert np.array_equal(ours, logical)


@pytest.mark.parametrize("shape", [(2, 5), (2, 4, 3), (3, 3, 3, 5), (2, 4, 3, 1, 300)])
def test_ncnn_batches_lie_where_the_real_ncnn_puts_them(shape):
    mat = ncnn.Mat(np.zeros(shape, np.float32), batch_index=0)
    layout = nl.Layout("ncnn:batch", shape, "float32")
    first, second = (mat.batch(n).numpy() for n in (0, 1))
    strides = (second.ctypes.data - first.ctypes.data, *first.strides)
    assert all(n == 1 or 4 * a == b for n, a, b in zip(shape, layout.strides, strides))
    assert layout.span == shape[0] * int(re.search(r"nstep=(\d+)", repr(mat))[1])


def test_sizes_without_allocating():
    chw32, hwc8 = (nl.Layout(f"tensorrt:{name}", (1, 13, 2, 1)) for name in ("CHW32", "HWC8"))
    assert (chw32.span, chw32.offset((0, 12, 1, 0))) == (64, 44)
    assert (hwc8.span, hwc8.offset((0, 12, 1, 0))) == (32, 28)


@pytest.mark.parametrize(
    ("format", "shape", "message"),
    [
        ("NC4HW4", IMAGE, "mnn:NC4HW4.*nChw4c"),
        ("FRACTAL_NZ", IMAGE, "ascend:FRACTAL_NZ"),
        ("tensorrt:CHW33", IMAGE, "did you mean 'tensorrt:CHW32'"),
        ("rknn:NC1HWC2", IMAGE, "needs c2"),
        ("rknn:NC1HWC2,c2=0", IMAGE, "between 1"),
        ("rknn:NC1HWC2,c0=16", IMAGE, "takes c2"),
        ("rknn:NC1HWC2,c2=16", VOLUME, "for 4 axes, not 5"),
        ("tensorrt:CHW4", (3, 3), "3 to 26 axes, not 2"),
        ("tensorrt:DLA_HWC4", (1, 2, 3, 3), "1, 3 or 4 channels, not 2"),
        ("ascend:NC1HWC0", IMAGE, "pass a dtype"),
        ("ncnn", VOLUME, "ncnn:batch"),
        ("ncnn:pack3", IMAGE, "power of two"),
        ("tvm:nChw16c", IMAGE, "upper case"),
        ("xla:{1,1}", (3, 3), "once"),
        ("xla:{1,0:T(*,4)}", (3, 3), "merges axes"),
        ("xla:{1,0:T(8,128)(3,1)}", (3, 3), "does not divide"),
        ("xla:{1,0:T(2,4)(2,1,1)}", (3, 3), "count of tiles"),
        ("xla:{0:T(2,2)}", (3,), "more entries"),
        ("xla:1,0", (3, 3), "cannot read"),
    ],
)
def test_refusals(format, shape, message):
    with pytest.raises(nl.LayoutError, match=message):
        nl.Layout(format, shape)
