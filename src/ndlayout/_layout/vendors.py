"""The table of vendor formats. It is data only; formats.py expands its rows."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .errors import LayoutError, RankError, Shape


class Parameter(NamedTuple):
    name: str
    meaning: str
    default: int | None = None  # None if it must be given
    byte_default: int | None = None  # the default for one-byte items, where that differs


class Vendor(NamedTuple):
    """`axes` is the logical order and `memory` a format over it. `*` is any number of axes."""

    name: str
    axes: str
    memory: str
    source: str
    parameters: tuple[Parameter, ...] = ()
    note: str = ""
    ran: bool = False  # checked against the running software, not only against its description
    variant: Callable[[Shape, Mapping[str, int]], str] | None = None  # replaces `memory`


def _ncnn(shape: Shape, given: Mapping[str, int], batched: bool = False) -> str:
    pack, dims = given["pack"], len(shape) - batched
    if dims > 4:
        raise RankError(
            f"a Mat has 1 to 4 axes, not {dims}"
            + ("" if batched else "; write 'ncnn:batch' if the first axis is the batch")
        )
    if pack & (pack - 1):
        raise LayoutError(f"an elempack is a power of two such as 4, 8 or 16, not {pack}")
    parts = ["n" * batched + (f"C*{pack}c" if pack > 1 else "c*")]
    parts.append("align=c:16" if dims > 2 else "tail=16")
    if batched and shape[0] > 1:
        parts.append("align=n:4096")
    return ",".join(parts)


def _dla_hwc4(shape: Shape, given: Mapping[str, int]) -> str:
    if shape[-3] not in (1, 3, 4):
        raise LayoutError(f"it takes 1, 3 or 4 channels, not {shape[-3]}")
    return f"*hwc{',pad=c:4' * (shape[-3] > 1)},align=h:{given['row']}"


_NCNN = "ncnn, src/mat.cpp"
_TENSORRT = "TensorRT, the TensorFormat enum"
_MNN = "MNN, CPUTensorConvert.cpp"
_RKNN = "Rockchip's RKNN demo converter"
_ASCEND = "Ascend CANN 8.0, the Format page"

_ELEMPACK = Parameter("pack", "the Mat's elempack; 'pack4' is short for 'pack=4'", 1)
_C0 = Parameter("c0", "items in a block", 16, byte_default=32)

VENDORS = (
    Vendor(
        "ncnn",
        "c*",
        "C*{pack}c,align=c:16",
        _NCNN,
        (_ELEMPACK,),
        "1 to 4 axes. With 1 or 2, the whole is aligned instead of each channel.",
        ran=True,
        variant=_ncnn,
    ),
    Vendor(
        "ncnn:batch",
        "nc*",
        "nC*{pack}c,align=c:16,align=n:4096",
        _NCNN,
        (_ELEMPACK,),
        "A batch of such Mats. A batch of one is not aligned to 4096.",
        ran=True,
        variant=lambda shape, given: _ncnn(shape, given, batched=True),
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
        (Parameter("row", "bytes that a row is aligned to: 64 on Orin, 32 on Xavier", 64),),
        "1, 3 or 4 channels. A single one is not padded.",
        variant=_dla_hwc4,
    ),
    Vendor("tensorrt:HWC16", "*chw", "*hwC16c", _TENSORRT),
    Vendor("tensorrt:DHWC", "*cdhw", "*dhwc", _TENSORRT),
    Vendor(
        "mnn:NC4HW4",
        "nc*",
        "Cn*{pack}c",
        _MNN,
        (Parameter("pack", "the backend's pack: 8 for AVX2 and Arm fp16, 16 for AVX-512", 4),),
        "The batch lies inside the channel block. Early releases had it outside: 'nChw4c'.",
    ),
    Vendor(
        "rknn:NC1HWC2",
        "nchw",
        "nChw{c2}c",
        _RKNN,
        (Parameter("c2", "dims[4] of the native tensor attribute, often 8 or 16"),),
        "For a w_stride or h_stride above the extent, add 'pad=w:N' or 'pad=h:N'.",
    ),
    Vendor("ascend:NC1HWC0", "nchw", "nChw{c0}c", _ASCEND, (_C0,)),
    Vendor(
        "ascend:FRACTAL_Z",
        "oihw",
        "IhwO16o{c0}i",
        _ASCEND,
        (_C0,),
        "Ungrouped weights. Ascend reports the first three physical axes as one.",
    ),
    Vendor("ascend:FRACTAL_NZ", "*rc", "*CR16r{c0}c", _ASCEND, (_C0,), "Rows r and columns c."),
)

# These two are notations rather than names: each row shows an example.
NOTATIONS = (
    Vendor(
        "xla:{1,0:T(8,128)(2,1)}",
        "ab",
        "AB4a128b2a",
        "XLA, docs/tiled_layout.md",
        note="Any axis order and tiles. A later tile must divide the one before and stay inside "
        "it; '*' is refused.",
    ),
    Vendor(
        "tvm:NCHW16c",
        "nchw",
        "nChw16c",
        "TVM, data_layout.cc",
        note="Any named tag with whole axes in upper case and pieces in lower case.",
    ),
)
