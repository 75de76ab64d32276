"""The code itself: NVIDIA's assembler takes it, and its accesses are the fast kind."""

import re

import numpy as np
import pytest

import ndlayout as nl
from ndlayout import _core
from ndlayout._cuda import back_end
from ndlayout._cuda.module import generate
from ndlayout._cuda.plan import ARCHITECTURES, target_of
from ndlayout._llvm import compiler
from ndlayout.weights._codec import blank
from ndlayout.weights._schemes import parse
from tests.support.gpu import assembled, known_to_ptxas, layer_norm
from tests.support.kernels import forget_calls

# Each has rows that allow vectors on both sides.
CONVERSIONS = [
    ((1 << 15,), "a", "f4", "a", "f4"),
    *(((256, 384), "ab", dtype, "ba", dtype) for dtype in ("u1", "f2", "f4", "f8")),
    ((256, 384), "ab", "f4", "ba", "i1"),
    ((256, 384), "ab", "i1", "ba", "f4"),
    ((256, 384), "ab", "f4", "ba", "bfloat16"),
    *(((2, 64, 16, 32), "abcd", dtype, "acdb", dtype) for dtype in ("i1", "f2", "f4")),
    *(((2, 64, 16, 32), "acdb", dtype, "abcd", dtype) for dtype in ("i1", "f2", "f4")),
    ((2, 64, 16, 32), "abcd", "f4", "aBcd16b", "f4"),
    ((2, 64, 16, 32), "aBcd16b", "f4", "abcd", "f4"),
    ((2, 64, 16, 32), "aBcd8b", "f4", "aBcd16b", "f4"),
    ((2, 64, 16, 32), "abcd", "f2", "aBcd2b", "f2"),
    ((2, 64, 16, 32), "abcd", "f4", "aBcd4b", "i1"),
    ((2, 64, 16, 32), "abcd", "i1", "aBcd32b", "i1"),
    ((2, 64, 16, 32), "aBcd32b", "i1", "abcd", "f4"),
    ((2, 64, 16, 32), "aBcd4b", "i1", "aBcd32b", "i1"),
    ((1, 3, 64, 256), "acdb", "u1", "abcd", "f4"),
    ((1, 3, 64, 256), "acdb", "u1", "abcd", "u1"),
    ((1, 3, 64, 256), "abcd", "f4", "acdb", "f4"),
    ((1, 3, 64, 256), "abcd", "f4", "acdb", "u1"),
    ((1, 3, 64, 256), "abcd", "f2", "aBcd8b", "f2"),
    ((1, 3, 64, 256), "acdb", "u1", "aBcd4b", "u1"),
    ((2, 256, 7, 7), "abcd", "f4", "acdb", "f4"),
    ((2, 256, 7, 7), "acdb", "f4", "abcd", "f4"),
    ((64, 64, 3, 3), "abcd", "f4", "ABcd16b16a", "f4"),
    ((256, 256), "ab", "bfloat16", "BA16a64b2a", "bfloat16"),
]

EXP2 = "ex2.approx.ftz.f32"  # within `exp`, whose accuracy is tested

ODD_TILES = [
    ((2, 64, 7, 7), "abcd", "f4", "aBcd16b", "f4"),
    ((2, 96, 13, 13), "acdb", "f4", "abcd", "i1"),
]


def _named(case):
    shape, *rest = case
    return "{} {} {} to {} {}".format("x".join(map(str, shape)), *rest)


def _warp_accesses(trace):
    """The kind, the width and the addresses of each load or store that a warp has executed."""
    module, log = trace
    log = log[np.argsort(log["site"], kind="stable")]
    keys = np.stack([log["site"], log["block"], log["thread"] // 32], axis=1)
    for part in np.split(log, 1 + np.flatnonzero(np.diff(keys, axis=0).any(axis=1))):
        turns = np.arange(len(part)) - np.searchsorted(part["thread"], part["thread"])  # of a loop
        for turn in range(turns.max() + 1):
            own = part[turns == turn]
            yield module.sites[own["site"][0]], int(own["nbytes"][0]), own


def _conflicts(nbytes, own):
    """Extra turns: the most words that one bank must give, less one. 8 bytes go by half warps."""
    extra = 0
    for half in np.unique(own["thread"] * max(nbytes, 4) // 128):
        addresses = own["address"][own["thread"] * max(nbytes, 4) // 128 == half]
        words = np.unique([(addresses + byte) // 4 for byte in range(0, nbytes, 4)])
        extra += np.bincount((words % 32).astype(int)).max() - 1
    return extra


def _traced(simulator, call):
    simulator.traces = []
    call()
    simulator.cuCtxSynchronize()
    return [access for trace in simulator.traces for access in _warp_accesses(trace)]


@pytest.mark.parametrize("case", CONVERSIONS, ids=_named)
def test_accesses_are_wide_coalesced_and_free_of_bank_conflicts(simulator, case):
    shape, held, dtype, tag, to = case
    simulator.aligned = True
    x = nl.zeros(shape, dtype=dtype, layout=held, device="cuda")
    y = nl.zeros(shape, dtype=to, layout=tag, device="cuda")
    accesses = _traced(simulator, lambda: nl.copyto(y, x))
    report = nl.explain(nl.copyto, y, x)
    for kind, array in ("global load", x), ("global store", y):
        own = [(nbytes, part["address"]) for name, nbytes, part in accesses if name == kind]
        assert {nbytes for nbytes, _ in own} == {16}, report
        # No 32-byte sector is asked for twice, but for the one that stands in for missing elements.
        sectors = sum(len(np.unique(addresses // 32)) for _, addresses in own)
        spare = sum(len(np.unique(addresses)) < len(addresses) for _, addresses in own)
        assert sectors - spare <= array.storage.size / 32 * 1.01, report
        lines = sum(len(np.unique(addresses // 128)) for _, addresses in own)
        assert lines - spare <= array.storage.size / 128 * 2, report
    assert not sum(_conflicts(n, part) for name, n, part in accesses if "shared" in name), report


@pytest.mark.parametrize("case", ODD_TILES, ids=_named)
def test_tiles_of_odd_sizes_have_few_conflicts(simulator, case):
    shape, held, dtype, tag, to = case
    simulator.aligned = True
    x = nl.zeros(shape, dtype=dtype, layout=held, device="cuda")
    accesses = _traced(simulator, lambda: x.to(tag, to))
    assert sum(_conflicts(n, part) for name, n, part in accesses if "shared" in name) < x.size / 16


def _sectors(accesses, kind):
    """How many are asked for, if each warp's access asks anew."""
    return sum(len(np.unique(own["address"] // 32)) for name, _, own in accesses if name == kind)


@pytest.mark.parametrize("function", [nl.sum, nl.max, nl.softmax])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(
    ("shape", "layout", "axes"),
    [
        ((16, 4096), "C", 1),
        ((512, 64), "C", 1),
        ((64, 256), "C", 0),
        ((2, 64, 16, 16), "nChw16c", 1),
        ((2, 64, 16, 16), "nChw16c", (0, 2, 3)),
    ],
)
def test_a_reduction_reads_each_term_once_in_wide_accesses(
    simulator, scheduled_as_if_large, function, dtype, shape, layout, axes
):
    simulator.aligned = True
    x = nl.ones(shape, dtype=dtype, layout=layout, device="cuda")
    simulator.cuCtxSynchronize()
    accesses, report = _traced(simulator, lambda: function(x, axes)), nl.explain(function, x, axes)
    assert {n for name, n, _ in accesses if name == "global load"} <= {8, 16}, report
    assert _sectors(accesses, "global load") == x.nbytes / 32, report
    if function is nl.softmax:
        assert _sectors(accesses, "global store") == x.nbytes / 32, report
    assert not sum(_conflicts(n, part) for name, n, part in accesses if "shared" in name), report


@pytest.mark.parametrize("function", [nl.sum, nl.mean, nl.var, nl.softmax])
def test_a_reduction_computes_little_in_float64(simulator, monkeypatch, function):
    """Most GPUs keep up with their memory at about two such instructions for each float32."""
    simulator.aligned = True
    (spec,) = _specs(lambda: function(_ones((512, 4096), "f4"), 1), monkeypatch).values()
    instructions = re.findall(
        r"\b(?:add|sub|mul|fma|cvt|div|rcp)[.\w]*\.f64", _ptx({"k": spec}, 90)
    )
    assert 0 < len(instructions) < 2 * spec.steps * spec.lanes


@pytest.mark.parametrize(
    "scheme", ["gguf:Q4_0", "gguf:Q4_K", "gguf:Q8_0", "gptq", "awq", "mlx", "bnb:nf4", "nvfp4"]
)
def test_decoding_is_one_kernel_with_wide_coalesced_stores(simulator, scheme):
    simulator.aligned = True
    weight = nl.weights.encode(np.ones((256, 1024), "f2"), scheme).to_device("cuda")
    accesses, report = (
        _traced(simulator, lambda: weight.decode("f2")),
        nl.explain(weight.decode, "f2"),
    )
    assert len(simulator.traces) == 1
    assert {n for name, n, _ in accesses if name == "global store"} == {16}, report
    assert _sectors(accesses, "global store") == 2 * weight.size / 32, report
    # The first cache serves a block's repeated reads, and little beside the weight is read into it.
    loads = np.concatenate([own for name, _, own in accesses if name == "global load"])
    fetched = np.unique(np.stack([loads["block"], loads["address"] // 32]), axis=1).shape[1]
    assert fetched < 1.25 * weight.nbytes / 32, report


def test_the_measure_sees_conflicts(simulator, monkeypatch):
    from ndlayout._cuda import staging, tile_kernel

    def plain(spec, access):
        found = staging.staging(spec, access)._replace(skew=0)
        return found._replace(pitch=found.row)

    monkeypatch.setattr(tile_kernel, "staging", plain)
    x = nl.zeros((128, 128), dtype="i4", device="cuda")
    accesses = _traced(simulator, lambda: x.to("F", "u4"))
    assert sum(_conflicts(n, part) for name, n, part in accesses if "shared" in name) > 1000


def test_rows_of_odd_length_are_still_coalesced(simulator):
    x = nl.zeros((257, 255), dtype="f4", device="cuda")
    accesses = _traced(simulator, lambda: x.to("F"))
    for kind in "global load", "global store":
        sectors = sum(len(np.unique(own["address"] // 32)) for k, _, own in accesses if k == kind)
        assert sectors < 1.4 * x.nbytes / 32
    assert not sum(_conflicts(n, part) for name, n, part in accesses if "shared" in name)


def test_extents_are_arguments(simulator):
    for shape in (300, 500), (1000, 260), (264, 4000):
        simulator.aligned = True
        nl.zeros(shape, dtype="f4", device="cuda").to("F")
    assert len(simulator.launched) == 3 and len(set(simulator.launched)) == 1


def _ones(shape, dtype, layout=None):
    return nl.empty(shape, dtype=dtype, layout=layout, device="cuda")


def _long(x, y):
    for _ in range(20):
        x = nl.tanh(x) + y
    return x


def _weight(scheme):
    codec, shape = parse(scheme)[1], (256, 1024)
    return nl.weights.wrap(scheme, blank(codec, shape, np.dtype("f2")), shape).to_device("cuda")


BIG = 4, 85, 64, 64
KINDS = {
    **{
        _named(case): lambda case=case: _ones(case[0], case[2], case[1]).to(*case[3:], copy=True)
        for case in CONVERSIONS[:8] + CONVERSIONS[22:25] + CONVERSIONS[-4:]
    },
    "ragged blocks": lambda: _ones(BIG, "f4").to("nChw16c", "f2"),
    "odd bytes": lambda: _ones((301, 303), "u1").to("F"),
    "tables": lambda: _ones((2, 700, 9), "f4", "aBc16b")[:, ::3].to("aBc5b"),
    **{
        f"floats at an odd address, as {dtype}": lambda dtype=dtype: nl.copyto(
            nl.from_physical(_ones(8001, "u1"), "C", 1000, dtype, offset=1), _ones(1000, "i2")
        )
        for dtype in ("f2", "f4", "f8")
    },
    "quantize, byte by byte": lambda: nl.quantize(_ones((99, 3), "f4")[:, 1:], 0.5, layout="F"),
    "float8": lambda: _ones(BIG, "f8").to("nhwc", "float8_e4m3fn"),
    "filling": lambda: nl.full(BIG, 2.5, dtype="f2", layout="nChw8c", device="cuda"),
    "arithmetic": lambda: nl.fuse(lambda x, y: (x * y + x) / y - 1)(
        _ones(BIG, "f4"), _ones(BIG, "f4", "nhwc")
    ),
    "bfloat16": lambda: _ones(BIG, "bfloat16") * _ones((85, 1, 1), "bfloat16"),
    "integers": lambda: nl.fuse(lambda x, y: (x // y, x % y, x**y))(
        _ones(BIG, "i8"), _ones(BIG, "i8")
    ),
    **{
        f"functions of {dtype}": lambda dtype=dtype: nl.fuse(
            lambda x: nl.sin(x) + nl.cos(x) + nl.exp(x) + nl.log(x) + x**x + x % 3
        )(_ones(BIG, dtype))
        for dtype in ("f4", "f8")
    },
    "a long expression": lambda: nl.fuse(_long)(_ones(BIG, "f2"), _ones(BIG, "f2", "nhwc")),
    "many operands": lambda: nl.add_n(
        [_ones(BIG, "f4", ["nchw", "nhwc"][n % 2]) for n in range(32)]
    ),
    "quantize": lambda: nl.quantize(_ones(BIG, "f4"), np.ones(85), axis=1, layout="nChw32c"),
    **{
        f"{name} along {axes} of {dtype}": lambda name=name, axes=axes, dtype=dtype: getattr(
            nl, name
        )(_ones(BIG, dtype), axes)
        for name, axes, dtype in [
            ("sum", None, "f4"),
            ("sum", 0, "u1"),
            ("var", (0, 2, 3), "f4"),
            ("var", 1, "f2"),
            ("argmax", 1, "f4"),
            ("softmax", (2, 3), "f4"),
            ("softmax", (1, 2, 3), "bfloat16"),
            ("log_softmax", 1, "f2"),
        ]
    },
    "softmax of the longest row in registers": lambda: nl.softmax(_ones((9, 32_760), "f4")),
    "softmax of an odd row": lambda: nl.softmax(_ones((200, 50_257), "bfloat16")),
    **{
        f"a norm of {length} {dtype}": lambda length=length, dtype=dtype: nl.fuse(layer_norm)(
            _ones((200, length), dtype), _ones(length, dtype), _ones(length, dtype)
        )
        for length, dtype in [(32_768, "f4"), (24_001, "f2"), (16_384, "f8"), (90_000, "f4")]
    },
    "rows by index": lambda: _ones((500, 512), "f2")[_ones(100, "i8")],
    **{
        f"decoding {scheme}": lambda scheme=scheme: _weight(scheme).decode("bfloat16")
        for scheme in ("gguf:Q5_K", "gguf:IQ4_XS", "awq", "gptq")
    },
    "quantize to int4": lambda: nl.quantize(_ones((512, 512), "f2"), 0.5, dtype="int4"),
    "dequantize int4": lambda: nl.dequantize(
        _ones((512, 512), "int4"), np.ones((512, 16)), axis=1, block_size=32
    ),
}


def _specs(call, monkeypatch):
    """Those of the kernels that a call would launch."""
    specs = {}

    def note(device, checks, code):
        specs[code.spec._replace(checks=checks)] = None
        return 0, 0, 0, None

    monkeypatch.setattr(back_end, "_loaded", note)
    monkeypatch.setattr(_core, "execute", lambda *args: None)
    forget_calls()
    call()
    forget_calls()
    return {f"kernel{number}": spec for number, spec in enumerate(specs)}


def _ptx(specs, architecture):
    target = target_of(architecture)
    return compiler.emit_assembly(generate(specs, target), target).partition("// IR")[0]


def _floats_stored_in_part(ptx):
    """ptxas would store such a register's value as an integer, and not its low bits."""
    floats = re.findall(
        r"(?:(?:add|sub|mul|fma|div)[.\w]*\.|cvt(?:\.rn)?\.)f(\d\d)\S*\s+(%\w+),", ptx
    )
    stores = re.findall(r"st\.\w+\.b(\d+)\s+\[.*\], (%\w+);", ptx)
    widths = {register: int(bits) for bits, register in floats}
    return [register for bits, register in stores if widths.get(register, 0) > int(bits)]


@pytest.mark.parametrize("kind", KINDS)
def test_ptxas_assembles_it_without_spills(simulator, monkeypatch, tmp_path, kind):
    simulator.aligned = True
    specs = _specs(KINDS[kind], monkeypatch)
    for architecture in known_to_ptxas(50, 75, 87, 90):
        ptx = _ptx(specs, architecture)
        functions = ptx.split(".entry")
        report = assembled(ptx, architecture, tmp_path)
        assert report.count("Compiling entry function") == len(specs) > 0
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, report
        assert ".extern" not in ptx and not any(map(_floats_stored_in_part, functions))
    # Without a rounding mode, ptxas may contract them.
    assert not re.search(r"\.ftz|\.approx|\.full|\b(add|sub|mul)\.f(32|64)", ptx.replace(EXP2, ""))
    if not re.search("functions|long|integers|var|softmax|norm", kind):
        assert not re.search(r"\bfma\.|\b(div|rem)\.[su]", ptx)


@pytest.mark.parametrize("scheme", ["gguf:Q4_K", "gptq"])
def test_a_product_stays_in_registers(simulator, monkeypatch, tmp_path, scheme):
    """The assembler may spill a word or two, to fit one more block."""
    simulator.aligned = True
    specs = _specs(lambda: _weight(scheme).linear(_ones((4, 1024), "f2")), monkeypatch)
    for architecture in known_to_ptxas(50, 90):
        report = assembled(_ptx(specs, architecture), architecture, tmp_path)
        assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= 8, report


def test_every_architecture_that_can_be_named_is_known_to_llvm(simulator, monkeypatch, capfd):
    specs = _specs(KINDS["odd bytes"], monkeypatch)
    for architecture in ARCHITECTURES:
        assert f".target sm_{architecture}\n" in _ptx(specs, architecture)
    assert not capfd.readouterr().err
