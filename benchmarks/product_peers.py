"""What products are held against: ggml, each scheme's own package, and the CPU's peaks.

A peer gives its calls by name. Names that agree up to a colon are variants, and the fastest counts.
"""

import ctypes
import importlib.util
import itertools
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import linear

from ndlayout._llvm import host
from tests.support import runtimes

from .timing import aligned

THREADS = len(os.sched_getaffinity(0))
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
COLD_BYTES = 4 * max(
    (int(size.read_text().strip("K\n")) << 10 for size in _CACHES), default=64 << 20
)
FLOATS = torch.float32, torch.bfloat16, torch.float16


class Missing(Exception):
    """Something that a case needs. The message says how to get it."""


def copies_of(data, count):
    copies = aligned((count, *data.shape), data.dtype)
    copies[:] = data
    return copies


class _Context(ctypes.Structure):
    _fields_ = ("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)


class _Plan(ctypes.Structure):
    _fields_ = ("work_size", c_size_t), ("work", c_void_p), ("rest", c_void_p * 16)


_SIGNATURES = {  # the result's type, then the arguments'
    "version": [c_char_p],
    "type_name": [c_char_p, c_int],
    "init": [c_void_p, _Context],
    "new_tensor": [c_void_p, c_void_p, c_int, c_int, c_void_p],
    "get_data": [c_void_p, c_void_p],
    "mul_mat": [c_void_p] * 4,
    "mul_mat_id": [c_void_p] * 5,
    "new_graph": [c_void_p] * 2,
    "build_forward_expand": [None, c_void_p, c_void_p],
    "graph_plan": [_Plan, c_void_p, c_int, c_void_p],
    "graph_compute": [c_int, c_void_p, c_void_p],
    "threadpool_params_init": [None, c_void_p, c_int],
    "threadpool_new": [c_void_p] * 2,
    "backend_cpu_reg": [c_void_p],
    "backend_cpu_buffer_type": [c_void_p],
    "backend_reg_dev_get": [c_void_p, c_void_p, c_size_t],
    "backend_reg_get_proc_address": [c_void_p, c_void_p, c_char_p],
    "backend_dev_supports_op": [c_bool, c_void_p, c_void_p],
    "backend_alloc_ctx_tensors_from_buft": [c_void_p] * 3,
    "backend_buffer_get_size": [c_size_t, c_void_p],
    "backend_buffer_free": [None, c_void_p],
    "backend_tensor_set": [None, c_void_p, c_void_p, c_size_t, c_size_t],
    "log_set": [None, c_void_p, c_void_p],
}
_DATA_OFFSET = 248  # of the pointer in a ggml_tensor
_SILENCE = ctypes.CFUNCTYPE(None)(lambda: None)


@cache
def ggml():
    folder = os.environ.get("GGML_LIBRARIES")
    if not folder and (package := importlib.util.find_spec("llama_cpp")):
        folder = Path(package.origin).with_name("lib")
    if not folder or not Path(folder, "libggml-cpu.so").exists():
        raise Missing(
            "ggml: set GGML_LIBRARIES to the folder with a current llama.cpp's libggml-cpu.so, or "
            "build one for this CPU: `pip install --no-binary llama-cpp-python llama-cpp-python`"
        )
    ctypes.CDLL(Path(folder, "libggml-base.so"))
    library = ctypes.CDLL(Path(folder, "libggml-cpu.so"))
    if library.ggml_cpu_has_avx512() and host.target().vector_bytes < 64:
        raise Missing(
            "ggml: this one uses AVX-512 and ndlayout does not; set GGML_LIBRARIES to one that was "
            "built with -DGGML_NATIVE=OFF -DGGML_AVX2=ON"
        )
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    library.ggml_log_set(_SILENCE, None)
    library.ggml_cpu_init()
    return library


@cache
def _threadpool():
    parameters = ctypes.create_string_buffer(4096)
    ggml().ggml_threadpool_params_init(parameters, THREADS)
    return ggml().ggml_threadpool_new(parameters)


def _tensor(context, type, shape):
    """A tensor with no memory, and its pointer to that."""
    names = (ggml().ggml_type_name(number) or b"" for number in itertools.count())
    number = next(n for n, name in enumerate(names) if name.decode().lower() == type.lower())
    extents = (c_int64 * len(shape))(*reversed(shape))
    tensor = ggml().ggml_new_tensor(context, number, len(shape), extents)
    return tensor, c_void_p.from_address(tensor + _DATA_OFFSET)


def _ggml_product(w, x, experts, count, buffer_type):
    """A planned graph that takes `count` copies of the weight in turn, or None if unsupported."""
    library, data = ggml(), w.tensors["data"]
    device = library.ggml_backend_reg_dev_get(library.ggml_backend_cpu_reg(), 0)
    context = library.ggml_init(_Context(1 << 18, None, True))
    weight, weight_pointer = _tensor(context, w.scheme.removeprefix("gguf:"), w.shape)
    buffer = library.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
    assert weight_pointer.value == library.ggml_get_data(weight), "ggml_tensor has changed"
    operands = []
    for type, array in [("f32", x)] if experts is None else [("f32", x), ("i32", experts)]:
        tensor, pointer = _tensor(context, type, array.shape)
        pointer.value = array.ctypes.data
        operands.append(tensor)
    multiply = library.ggml_mul_mat if experts is None else library.ggml_mul_mat_id
    product = multiply(context, weight, *operands)
    if not library.ggml_backend_dev_supports_op(device, product):
        return library.ggml_backend_buffer_free(buffer)

    # The copies lie in the same kind of pages as ours.
    library.ggml_backend_tensor_set(weight, data.ctypes.data, 0, data.nbytes)
    stored = ctypes.c_uint8 * library.ggml_backend_buffer_get_size(buffer)
    copies = copies_of(np.asarray(stored.from_address(weight_pointer.value)), count)
    addresses = itertools.cycle([copy.ctypes.data for copy in copies])
    out = aligned((*(x.shape[:1] if experts is None else experts.shape), w.shape[-2]), "f4")
    c_void_p.from_address(product + _DATA_OFFSET).value = out.ctypes.data
    graph = library.ggml_new_graph(context)
    library.ggml_build_forward_expand(graph, product)
    plan = library.ggml_graph_plan(graph, THREADS, _threadpool())
    work = aligned(plan.work_size + 1, "u1")
    plan.work = work.ctypes.data
    compute = partial(library.ggml_graph_compute, graph, ctypes.byref(plan))

    def call():
        weight_pointer.value = next(addresses)
        compute()
        return out

    call.memory = copies, work, x, experts  # ggml holds only their addresses
    weakref.finalize(call, library.ggml_backend_buffer_free, buffer)
    return call


def ggml_products(w, x, experts, count):
    """From the plain buffer, and from each that repacks this type."""
    library = ggml()
    registry = library.ggml_backend_cpu_reg()
    address = library.ggml_backend_reg_get_proc_address(
        registry, b"ggml_backend_dev_get_extra_bufts"
    )
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(None)
    types = {"plain": library.ggml_backend_cpu_buffer_type()}
    types |= {f"repacked:{type}": type for type in itertools.takewhile(bool, extras)}
    calls = {name: _ggml_product(w, x, experts, count, type) for name, type in types.items()}
    return {f"ggml:{name}": call for name, call in calls.items() if call}


def onnx_runtime(w, x):
    import onnx
    import onnxruntime

    def product(level):
        sizes = {"N": w.shape[0], "K": w.shape[1], "block_size": 2 * w.tensors["B"].shape[-1]}
        node = onnx.helper.make_node(
            "MatMulNBits", ["x", *w.tensors], ["y"], domain="com.microsoft",
            bits=4, accuracy_level=level, **sizes,
        )  # fmt: skip
        ports = (
            [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None)] for n in "xy"
        )
        constants = [onnx.numpy_helper.from_array(array, name) for name, array in w.tensors.items()]
        opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
        graph = onnx.helper.make_graph([node], "product", *ports, constants)
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return lambda: session.run(None, {"x": x})[0]

    return {"peer:level 1": product(1), "rounding peer:level 4": product(4)}


def _in_each_dtype(product, x, dtypes=FLOATS):
    """`product` takes the activations, and gives the call."""
    return {
        f"peer:{str(dtype).removeprefix('torch.')}": product(torch.from_numpy(x).to(dtype))
        for dtype in dtypes
    }


def torch_int4(w, x):
    """Of a symmetric compressed-tensors weight."""
    parts = runtimes.as_torch(w.tensors)
    codes = (parts["weight_packed"][..., None] >> torch.arange(0, 32, 4).int() & 15).flatten(1)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = parts["weight_scale"].T
    scaling, group = torch.stack([scales, 0 * scales], -1), w.shape[1] // len(scales)
    multiply = torch._weight_int4pack_mm_for_cpu
    return _in_each_dtype(lambda x: partial(multiply, x, packed, group, scaling.to(x)), x)


def torch_int8(w, x):
    codes, scales = runtimes.as_torch(w.tensors).values()
    multiply = torch._weight_int8pack_mm
    return _in_each_dtype(lambda x: partial(multiply, x, codes, scales.flatten().to(x)), x)


def bitsandbytes(w, x):
    from bitsandbytes.nn import LinearNF4, Params4bit

    def product(x):
        layer = LinearNF4(*w.shape[::-1], False, x.dtype, device="meta").eval()
        parts = runtimes.as_torch(w.tensors)
        layer.weight = Params4bit.from_prequantized(
            parts.pop("weight"), parts, device="cpu", module=layer
        )
        return partial(layer, x)

    return _in_each_dtype(product, x, FLOATS[:2])


def mlx(w, x):
    import mlx.core as mx

    operands = [mx.array(array) for array in (x, *w.tensors.values())]

    def call():
        mx.eval(y := mx.quantized_matmul(*operands, group_size=64, bits=4))
        return y

    return {"peer:float32": call}


def gptqmodel(w, x):
    """Its best CPU route that needs no compiler: it repacks for PyTorch's int4 kernel."""
    from gptqmodel.nn_modules.qlinear.torch_aten_kernel import TorchAtenLinear
    from gptqmodel.nn_modules.qlinear.torch_aten_kernel_awq import TorchAtenAwqLinear

    def product(x):
        kind = TorchAtenAwqLinear if w.scheme.startswith("awq") else TorchAtenLinear
        rows, columns = w.shape
        layer = kind(4, 128, False, kind is TorchAtenLinear, columns, rows, register_buffers=True)
        for name, tensor in runtimes.as_torch(w.tensors).items():
            setattr(layer, name, tensor)
        layer.optimized = True  # or it calls torch.compile on a method that is not used
        layer.post_init()
        return partial(layer.eval(), x)

    return _in_each_dtype(product, x, FLOATS[1:])


def compressed_tensors(w, x):
    """It has no product of its own, so a weight that stays packed is decoded in every call."""
    _, decode = runtimes.compressed_tensors("pack-quantized", num_bits=4, group_size=128)
    parts = runtimes.as_torch(w.tensors)
    return _in_each_dtype(lambda x: lambda: linear(x, decode(parts).to(x)), x, FLOATS[:1])


def torchao(w, x):
    """It encodes the decoded weight, which gives the same values again."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.quantization import Float8Tensor

    def product(x):
        dense = torch.from_numpy(np.asarray(w.decode())).to(x)
        if w.scheme.startswith("fp8"):
            return partial(linear, x, Float8Tensor.from_hp(dense))
        if w.scheme.startswith("mxfp4"):  # whose own product would round x to four bits
            packed = MXTensor.to_mx(dense, torch.float4_e2m1fn_x2, 32)
            return lambda: linear(x, packed.dequantize(x.dtype))
        scale = per_tensor_amax_to_scale(dense.abs().max())
        return partial(linear, x, NVFP4Tensor.to_nvfp4(dense, per_tensor_scale=scale))

    return _in_each_dtype(product, x, FLOATS[:2])


_LOOP = """
define void @run(ptr %data, i64 %count) {{
entry:
  call void asm sideeffect "{first}", ""()
  br label %loop
loop:
  %step = phi i64 [0, %entry], [%next, %loop]
  {body}
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""
_CHAINS = 12  # more sums than any core has in flight


def _per_second(body, count, data=None):
    """The most steps of a loop that all the threads make. Each gets a row of `data`."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = host.target()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features
    )
    text = _LOOP.format(first="vzeroall" if target.is_x86 else "", body=body)  # no subnormals
    with llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine) as engine:
        engine.finalize_object()
        run = ctypes.CFUNCTYPE(None, c_void_p, c_int64)(engine.get_function_address("run"))
        addresses = [None] * THREADS if data is None else [row.ctypes.data for row in data]
        seconds = []
        with ThreadPoolExecutor(THREADS) as pool:
            for _ in range(5):
                start = time.perf_counter()
                list(pool.map(run, addresses, [count] * THREADS))
                seconds.append(time.perf_counter() - start)
    return THREADS * count / min(seconds)


def _bytes_read(streams):
    data = copies_of(np.ones(COLD_BYTES // THREADS, "u1"), THREADS)
    lines = data.shape[1] // 64 // streams - 1 | 1  # odd, so that streams fall in different sets
    body = "%line = getelementptr <8 x i64>, ptr %data, i64 %step\n" + "".join(
        f"%at{n} = getelementptr <8 x i64>, ptr %line, i64 {n * lines}\n"
        f"load volatile <8 x i64>, ptr %at{n}, align 1\n"
        for n in range(streams)
    )
    return 64 * streams * _per_second(body, lines, data)


def _products(instructions, terms):
    """In `instructions`, # is a sum's register and @ the letter for the vectors' width."""
    target = host.target()
    letter, first = "z" if target.vector_bytes == 64 else "y", 16 if target.is_arm else 0
    chains = (instructions.replace("#", str(first + n)) for n in range(_CHAINS))
    text = r"\0A".join(chains).replace("@", f"%{letter}mm").replace(";", r"\0A")
    steps = _per_second(f'call void asm sideeffect "{text}", ""()', 4_000_000)
    return steps * _CHAINS * target.vector_bytes // 4 * terms


@cache
def peaks():
    """For each second: bytes read from memory, and multiply-adds of float32 and of bytes."""
    target = host.target()
    features = target.features.split(",")
    floats = "fmla v#.4s, v0.4s, v1.4s" if target.is_arm else "vfmadd231ps @14, @15, @#"
    if "+dotprod" in features:
        dots = "sdot v#.4s, v0.16b, v1.16b", 4
    elif target.is_arm:
        dots = "smlal v#.8h, v0.8b, v1.8b", 2
    elif "+avx512vnni" in features:
        dots = "vpdpbusd @14, @15, @#", 4
    elif "+avxvnni" in features:
        dots = "$(vex$) vpdpbusd @14, @15, @#", 4
    else:  # sums in 16 bits, which narrow codes allow for some steps
        dots = "vpmaddubsw @14, @15, @13; vpaddw @13, @#, @#", 4
    memory = max(map(_bytes_read, (1, 4, 8, 16)))
    return {"memory": memory, "float32": _products(floats, 1), "int8": _products(*dots)}
