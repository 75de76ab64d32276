"""The table of vendor formats. It is data only; formats.py expands its rows."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from . import rknn
from .errors import LayoutError, RankError, Shape

# From the text after `dims=`, the shape and the item size, to parameters and options.
NativeDims: TypeAlias = Callable[[str, Shape, float | None], list[str]]


class Parameter(NamedTuple):
    name: str
    meaning: str
    usual: tuple[int, ...]  # the values that a search tries
    default: int | None = None  # None if it must be given
    narrow: tuple[tuple[int, int], ...] = ()  # (bits of an item, default), where that differs


class Vendor(NamedTuple):
    """`axes` is the logical order and `memory` a format over it. `*` is any number of axes."""

    name: str
    axes: str
    memory: str
    source: str
    parameters: tuple[Parameter, ...] = ()
    note: str = ""
    ran: str = ""  # what the tests ask of the running software; empty if only `source` was read
    variant: Callable[[Shape, Mapping[str, int]], str] | None = None  # replaces `memory`
    native: NativeDims | None = None


def _ncnn(shape: Shape, values: Mapping[str, int], batched: bool = False) -> str:
    pack, dims = values["pack"], len(shape[1:] if batched else shape)
    if dims > 4:
        raise RankError(
            f"a Mat has 1 to 4 axes, not {dims}"
            + ("" if batched else "; write 'ncnn:batch' if the first axis is the batch")
        )
    if pack & (pack - 1):
        raise LayoutError(f"an elempack is a power of two such as 4, 8 or 16, not {pack}")
    parts = [("n" if batched else "") + (f"C*{pack}c" if pack > 1 else "c*")]
    parts.append("align=c:16" if dims > 2 else "tail=16")
    if batched and shape[0] > 1:
        parts.append("align=n:4096")
    return ",".join(parts)


def _dla_hwc4(shape: Shape, values: Mapping[str, int]) -> str:
    if shape[-3] not in (1, 3, 4):
        raise LayoutError(f"it takes 1, 3 or 4 channels, not {shape[-3]}")
    return f"*hwc{',pad=c:4' if shape[-3] > 1 else ''},align=h:{values['row']}"


_NCNN = "ncnn, src/mat.cpp"
_TENSORRT = "TensorRT, the TensorFormat enum"
_ASCEND = "Ascend CANN 8.0, the Format page"
_HAILO = "HailoRT, hailo_format_order_t in hailort.h"
_QUALCOMM = "Qualcomm's hexagon-mlir, PackUnpackUtils.cpp"

_ELEMPACK = Parameter("pack", "the Mat's elempack; 'pack4' is short for 'pack=4'", (4, 8, 16), 1)
_C0 = Parameter("c0", "items in a block", (16, 32, 8), 16, narrow=((8, 32), (4, 64)))
_HW_SHAPE = "The device's side. If the stream's hw_shape is wider still, add 'pad=w:N'."
_CROUTON = "For {}-bit items. The 2 KiB blocks in order; on the device a table points to each."

VENDORS = (
    Vendor(
        "ncnn",
        "c*",
        "C*{pack}c,align=c:16",
        _NCNN,
        (_ELEMPACK,),
        "1 to 4 axes. With 1 or 2, the whole is aligned instead of each channel.",
        ran="the bytes that convert_packing writes, for packs of 1, 4, 8 and 16",
        variant=_ncnn,
    ),
    Vendor(
        "ncnn:batch",
        "nc*",
        "nC*{pack}c,align=c:16,align=n:4096",
        _NCNN,
        (_ELEMPACK,),
        "A batch of such Mats. A batch of one is not aligned to 4096.",
        ran="the strides and size of batched Mats, unpacked",
        variant=lambda shape, values: _ncnn(shape, values, batched=True),
    ),
    Vendor("tensorrt:LINEAR", "*", "*", _TENSORRT),
    Vendor("tensorrt:CHW2", "*chw", "*Chw2c", _TENSORRT),
    Vendor("tensorrt:HWC8", "*chw", "*hwC8c", _TENSORRT),
    Vendor("tensorrt:CHW4", "*chw", "*Chw4c", _TENSORRT),
    Vendor("tensorrt:CHW16", "*chw", "*Chw16c", _TENSORRT),
    Vendor("tensorrt:CHW32", "*chw", "*Chw32c", _TENSORRT),
    Vendor("tensorrt:DHWC8", "*cdhw", "*dhwC8c", _TENSORRT),
    Vendor("tensorrt:CDHW32", "*cdhw", "*Cdhw32c", _TENSORRT),
    Vendor("tensorrt:HWC", "*chw", "*hwc", _TENSORRT),
    Vendor("tensorrt:DLA_LINEAR", "*chw", "*chw,align=h:64", _TENSORRT),
    Vendor(
        "tensorrt:DLA_HWC4",
        "*chw",
        "*hwc,pad=c:4,align=h:{row}",
        _TENSORRT,
        (Parameter("row", "bytes that a row is aligned to: 64 on Orin, 32 on Xavier", (32,), 64),),
        "1, 3 or 4 channels. A single one is not padded.",
        variant=_dla_hwc4,
    ),
    Vendor("tensorrt:HWC16", "*chw", "*hwC16c", _TENSORRT),
    Vendor("tensorrt:DHWC", "*cdhw", "*dhwc", _TENSORRT),
    Vendor(
        "cudnn:NCHW_VECT_C",
        "nchw",
        "nChw{vector}c",
        "cuDNN, the Core Concepts page",
        (Parameter("vector", "4 for INT8x4 and UINT8x4, 32 for INT8x32", (4, 32)),),
    ),
    Vendor(
        "mnn:NC4HW4",
        "nc*",
        "Cn*{pack}c",
        "MNN, CPUTensorConvert.cpp",
        (
            Parameter(
                "pack",
                "the backend's pack: 8 for AVX2 and Arm fp16, 16 in a build for AVX-512",
                (4, 8, 16),
                4,
            ),
        ),
        "The batch lies inside the channel block. Early releases had it outside: 'nChw4c'.",
        ran="the bytes that expr.convert writes, for a pack of 4 and 2 to 5 axes, and a CPU "
        "session's output in its own pack",
    ),
    Vendor(
        "onnxruntime:NCHWc",
        "nchw",
        "nChw{block}c",
        "ONNX Runtime, the com.microsoft.nchwc operators",
        (Parameter("block", "16 with AVX-512, 8 on other x86-64 CPUs", (16, 8)),),
        ran="the bytes that ReorderInput writes and ReorderOutput reads, in the CPU's own block",
    ),
    Vendor("openvino:b_fs_yx_fsv16", "nchw", "nChw16c", "OpenVINO, gpu_memory_formats.md"),
    Vendor(
        "rknn:NC1HWC2",
        "nchw",
        "nChw{c2}c",
        "Rockchip's rknn_model_zoo, yolov8_zero_copy.cc",
        (Parameter("c2", "the last of the native dims, often 8 or 16", (16, 8, 32, 4)),),
        "The runtime may add blocks of channels and pad each plane. 'dims=[1,6,80,80,16]' takes "
        "the native dims as it reports them, in place of c2=.",
        native=rknn.native_options,
    ),
    Vendor(
        "ethos-u:NHCWB16",
        "nchw",
        "nhCw16c",
        "Arm's Vela compiler, register_command_stream_util.py",
        ran="the address that Vela gives each element, and its tensors' sizes, for items of 1, 2 "
        "and 4 bytes",
    ),
    Vendor("hailo:NHCW", "*chw", "*hcw,align=c:8", _HAILO, note=_HW_SHAPE),
    Vendor("hailo:F8CR", "*chw", "*hCw8c", _HAILO, note=_HW_SHAPE),
    Vendor("qualcomm:Crouton_8", "nchw", "nHWC8h8w32c", _QUALCOMM, note=_CROUTON.format(8)),
    Vendor("qualcomm:Crouton_16", "nchw", "nHWC8h2w32c2w", _QUALCOMM, note=_CROUTON.format(16)),
    Vendor(
        "ascend:NC1HWC0",
        "nchw",
        "nChw{c0}c",
        _ASCEND,
        (_C0,),
        "For four-byte items, Atlas A2 and A3 need c0=8.",
    ),
    Vendor(
        "ascend:FRACTAL_Z",
        "oihw",
        "IhwO16o{c0}i",
        _ASCEND,
        (_C0,),
        "Ungrouped weights. Ascend reports the first three physical axes as one.",
    ),
    Vendor(
        "ascend:FRACTAL_NZ",
        "*rc",
        "*CR16r{c0}c",
        f"{_ASCEND}; CANN, aclnnConvertWeightToINT4Pack and aclnnNpuFormatCast",
        (_C0,),
        "Rows r and columns c. For four-byte items, Atlas A2 and A3 need c0=8. For 4-bit weights, "
        "Ascend 950 needs c0=16 or c0=32.",
    ),
    Vendor(
        "tenstorrent:TILE_LAYOUT",
        "*rc",
        "*RC2r2c16r16c",
        "TT-NN, the Tensor page",
        note="Tiles of 32x32 in four faces, in the host's order. Not for the block floats.",
    ),
)

# These two are notations rather than names: each row shows an example.
NOTATIONS = (
    Vendor(
        "xla:{1,0:T(8,128)(2,1)}",
        "ab",
        "AB4a128b2a",
        "XLA, docs/tiled_layout.md, layout.h and shape_util.cc",
        note="Any axis order, tiles, L(n), E(n) and S(n). A later tile must divide the one before "
        "and stay inside it; '*' is refused.",
        ran="the notation in XLA's parser, axis orders in its CPU buffers, and the offsets within "
        "tiles in Mosaic's affine map",
    ),
    Vendor(
        "tvm:NCHW16c",
        "nchw",
        "nChw16c",
        "TVM, data_layout.cc",
        note="Any layout with whole axes in upper case and pieces in lower case, such as NK16n or "
        "OIHW[4i4o]. 'src=NHWC' gives the order of the shape.",
        ran="forward_index of each element, and forward_shape, with one piece to an axis",
    ),
)
