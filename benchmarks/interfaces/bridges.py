"""nl.onednn, nl.ncnn and nl.ffi, beside PyTorch, and ncnn's and TVM FFI's own bindings."""

from functools import cache

import ncnn
import numpy as np
import torch
import tvm_ffi

import ndlayout as nl

from .case import cases

SHAPES = {"small": (1, 16, 4, 4), "large": (1, 64, 125, 125)}
TABLE = {
    "onednn.Conv2d": ("nl.onednn.Conv2d(filters, input_shape=shape, padding=1)",),
    "onednn.Conv2d.__call__": (
        "conv(preferred)",
        "torch.conv2d(t, t_filters, padding=1)",
        "torch.conv2d(t_last, t_filters_last, padding=1)",
    ),
    "onednn.Linear": ("nl.onednn.Linear(matrix, input_shape=rows.shape)",),
    "onednn.Linear.__call__": ("linear(rows)", "rows @ matrix.T", "t_rows @ t_matrix.T"),
    "onednn.to_memory_desc": ("nl.onednn.to_memory_desc(conv.src_layout, 'float32')",),
    "onednn.from_memory_desc": ("nl.onednn.from_memory_desc(descriptor)",),
    "ncnn.from_mat": ("nl.ncnn.from_mat(mat)", "mat.numpy()", "np.asarray(mat)"),
    "ncnn.to_mat": ("nl.ncnn.to_mat(image) => _.numpy()", "ncnn.Mat(image).clone() => _.numpy()"),
    "ncnn.to_mat, packed": (
        "nl.ncnn.to_mat(image, 4) => nl.ncnn.from_mat(_)",
        "ncnn.convert_packing(ncnn.Mat(image), 4, options) => nl.ncnn.from_mat(_)",
    ),
    "ffi.box": (
        "nl.ffi.box(array) => nl.ffi.unbox(_)",
        "tvm_ffi.from_dlpack(x) => np.from_dlpack(_)",
    ),
    "ffi.unbox": ("nl.ffi.unbox(boxed)", "np.from_dlpack(boxed)"),
    "ffi.get": ("nl.ffi.get(ECHO) => _(1)", "tvm_ffi.get_global_func(ECHO) => _(1)"),
    "ffi.names": ("nl.ffi.names()", "sorted(tvm_ffi.registry.list_global_func_names())"),
    "ffi.register": (
        "nl.ffi.register('sweep.a', override=True)(abs) => nl.ffi.get('sweep.a')(-1)",
        "tvm_ffi.register_global_func('sweep.b', abs, override=True) => nl.ffi.get('sweep.b')(-1)",
    ),
    "ffi.Function.__call__": ("echo(array)", "np.from_dlpack(native_echo(x))"),
}


@cache
def _variables(size):
    _, channels, _, _ = shape = SHAPES[size]
    normal = np.random.default_rng(0).standard_normal
    x, filters = normal(shape, np.float32), normal((channels, channels, 3, 3), np.float32)
    array, image = nl.asarray(x), x[0]
    rows, matrix = x.reshape(-1, channels), normal((channels, channels), np.float32)
    t, t_filters, t_rows, t_matrix = map(torch.from_numpy, (x, filters, rows, matrix))
    t_last, t_filters_last = (v.to(memory_format=torch.channels_last) for v in (t, t_filters))

    conv = nl.onednn.Conv2d(filters, input_shape=shape, padding=1)
    linear = nl.onednn.Linear(matrix, input_shape=rows.shape)
    preferred = array.to(conv.src_layout)
    descriptor = nl.onednn.to_memory_desc(conv.src_layout, "float32")

    mat, options = ncnn.Mat(image).clone(), ncnn.Option()
    options.num_threads = 1
    ECHO, boxed = "ndlayout.echo", tvm_ffi.from_dlpack(x)
    echo, native_echo = nl.ffi.get(ECHO), tvm_ffi.get_global_func(ECHO)
    return locals() | {"ncnn": ncnn, "tvm_ffi": tvm_ffi}


CASES = cases(TABLE, _variables)
