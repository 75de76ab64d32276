"""`nl.guess_layout` on dumps that NumPy packed."""

import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from ndlayout import _guess
from ndlayout._layout.vendors import NOTATIONS, VENDORS
from tests.guess import hidden
from tests.support import generate, oracle
from tests.support.process import run_python


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def guessed(stored, reference, tag, gaps=(), **options):
    """The guesses, the best of which must have the hidden offsets and dtype."""
    offsets, span = hidden.offsets_of(stored.shape, tag, gaps)
    dump = hidden.dump_of(stored, offsets, span, np.random.default_rng(0))
    guesses = nl.guess_layout(dump.tobytes(), reference, **options)
    assert np.array_equal(guesses[0].layout.offsets(), offsets), guesses
    assert (guesses[0].dtype, guesses[0].layout.span) == (stored.dtype, span), guesses
    return guesses


@pytest.mark.parametrize("seed", range(2 * generate.SEEDS))
def test_hidden_layouts(seed):
    case = hidden.case(seed)
    guesses = nl.guess_layout(case.dump.tobytes(), case.reference)
    right = [
        guess
        for guess in guesses.ties or guesses[:1]
        if np.array_equal(guess.layout.offsets(), case.offsets) and guess.dtype == case.dump.dtype
    ]
    assert right, f"{case.label}\n{guesses}"
    assert right[0].scale == (case.scale and pytest.approx(case.scale, rel=0.05))


@pytest.mark.parametrize("vendor", VENDORS + NOTATIONS[:1], ids=lambda vendor: vendor.name)
def test_every_vendors_format_is_found_and_named(vendor):
    name = vendor.name + {"rknn:NC1HWC2": ",c2=8,pad=w:8"}.get(vendor.name, "")
    name += ",pack=4" * name.startswith("ncnn")
    name += {"cudnn:NCHW_VECT_C": ",vector=4", "onnxruntime:NCHWc": ",block=8"}.get(name, "")
    shapes = {"DLA_HWC4": (3, 5, 7), "FRACTAL_Z": (20, 35, 1, 3), "ncnn": (12, 5, 3)}
    shape = (
        (10, 130) if "xla" in name else (2, 35, 2, 3, 3) if "d" in vendor.axes else (2, 35, 3, 5)
    )
    reference = normal(*next((s for key, s in shapes.items() if vendor.name.endswith(key)), shape))
    layout = nl.Layout(name, reference.shape, "float16")
    dump = np.full(layout.span, np.nan, np.float16)
    dump[layout.offsets()] = reference
    best = nl.guess_layout(dump, reference, dtype="float16")[0]
    assert best.layout.same_mapping(layout)
    assert name in best.vendors
    assert (best.score, best.scale, best.offset, best.tied) == (1, None, None, False)


@pytest.mark.parametrize(
    ("shape", "tag", "gaps", "name"),
    [
        ((2, 20, 3, 5), "acdb", [], "nhwc"),
        ((1, 3, 9, 7), "aBcd16b", [], "nChw16c"),
        ((20, 20, 3, 3), "ABcd4b16a4b", [], "OIhw4i16o4i"),
        ((33, 33, 1, 3), "ABcd4a8b8a4b", [], "OIhw4o8i8o4i"),
        ((8, 5, 7), "Ab4ac", [], "Ab4ac"),
        ((3, 9, 7), "bca", [(0, lambda n: 32)], "hwc,align=h:64"),
        ((3, 9, 7), "bca", [(0, lambda n: 23)], "bca,stride=b:46"),
        (
            (2, 20, 3, 5),
            "aBcd8b",
            [(2, lambda n: 48), (1, lambda n: 192)],
            "nChw8c,pad=h:4,pad=w:6",
        ),
        ((1, 50), "ab", [(0, lambda n: 128)], "ab,align=a:256"),
    ],
)
def test_it_gives_the_name_that_a_person_would(shape, tag, gaps, name):
    reference = normal(*shape)
    assert guessed(reference.astype("f2"), reference, tag, gaps, dtype="f2")[0].format == name


@pytest.mark.parametrize(
    "dtype", ["f8", "f4", "f2", "c8", oracle.BFLOAT16, ml_dtypes.float8_e4m3fn, "float8_e5m2"]
)
def test_it_tells_floats_apart(dtype):
    reference = normal(6, 5, 9) * (1 + 2j if dtype == "c8" else 1)
    guesses = guessed(reference.astype(dtype), reference, "cab")
    assert (guesses[0].score, guesses[0].scale, guesses.ties) == (1, None, ())


def test_floats_of_one_exponent_are_not_taken_for_scaled_integers():
    reference = np.random.default_rng(0).uniform(1, 2, (20, 30))
    assert not guessed(reference.astype("f2"), reference, "ba").ties


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point"),
    [("i1", 0.03, -7), ("u1", 0.02, 131), ("i1", 0.002, 40), ("i2", 1e-4, 0), ("u2", 2e-4, 30000)],
)
def test_it_reports_the_quantisation_even_if_most_items_saturate(dtype, scale, zero_point):
    reference, info = normal(1, 21, 10, 10), np.iinfo(dtype)
    stored = np.clip(np.rint(reference / scale) + zero_point, info.min, info.max).astype(dtype)
    best = guessed(stored, reference, "aBcd16b")[0]
    assert (best.scale, best.zero_point) == (pytest.approx(scale, rel=1e-3), zero_point)
    assert best.score == 1


def test_masks_and_almost_empty_references():
    mask = normal(30, 40) > 0
    guessed(mask, mask, "Ab8a")
    sparse = np.zeros((300, 400), np.float32)
    sparse.flat[np.random.default_rng(0).integers(sparse.size, size=12)] = normal(12)
    assert nl.guess_layout(sparse.T.copy(), sparse)[0].format == "ba"


def test_a_dump_that_is_partly_wrong_or_scaled_by_channel():
    reference = normal(1, 32, 6, 6)
    stored = reference.copy()
    stored[:, 28:] = np.nan
    assert 0.6 < guessed(stored, reference, "aBcd8b", dtype="f4")[0].score < 0.9
    stored = np.rint(reference * np.linspace(20, 35, 32)[:, None, None]).astype("i1")
    guessed(stored, reference, "acdb")


@pytest.mark.parametrize(("before", "after", "told"), [(52, 0, 0), (0, 37, 0), (13, 7, 13)])
def test_a_header_or_a_trailer(before, after, told):
    reference = normal(7, 9, 5)
    dump = b"\xff" * before + oracle.pack(reference, "cab").tobytes() + b"\xff" * after
    best = nl.guess_layout(dump, reference, offset=told)[0]
    assert best.offset == before
    found = nl.from_physical(dump, best.layout, dtype=best.dtype, offset=best.offset)
    assert np.array_equal(found, reference)


def test_ties_are_reported_simplest_first():
    half = normal(12, 12)
    guesses = nl.guess_layout(half + half.T, half + half.T)
    assert [guess.format for guess in guesses.ties] == ["C", "ba"]
    assert "The first 2 tie" in repr(guesses)
    small = np.random.default_rng(0).integers(100, size=(9, 11))
    guesses = nl.guess_layout(small.astype("i1").tobytes(), small)
    assert [guess.dtype.name for guess in guesses.ties] == ["int8", "uint8"]


def test_arrays_serve_as_dump_and_as_reference():
    reference = normal(2, 20, 3, 3)
    dump = nl.from_physical(oracle.pack(reference, "aBcd8b"), "aBcd8b", reference.shape)
    assert nl.guess_layout(dump, dump)[0].format == "nChw8c"
    assert nl.guess_layout(reference.transpose(0, 2, 3, 1), dump)[0].format == "nhwc"


@pytest.mark.parametrize(
    ("dump", "reference", "reason"),
    [
        (normal(32, 12, seed=1), normal(20, 12), "follows the reference"),
        (normal(16, seed=1), normal(2, 3), "follows the reference"),
        (bytes(960), normal(20, 12), "follows the reference"),
        (bytes(100), normal(20, 12), r"has 100 bytes, but shape \(20, 12\) needs 120 even as int4"),
        (bytes(960), np.ones((20, 12)), "no two different"),
        (bytes(960), np.full((20, 12), np.nan), "no two different"),
        (bytes(4), np.float32(1), "no two different"),
        (b"", np.zeros((0, 3)), "no two different"),
    ],
    ids=range(8),
)
def test_it_says_when_nothing_fits(dump, reference, reason):
    guesses = nl.guess_layout(dump, reference)
    assert not guesses
    assert repr(guesses).startswith("Nothing fits")
    with pytest.raises(IndexError, match=reason):
        guesses[0]


def test_the_search_is_bounded_and_says_when_it_was_cut_short(monkeypatch):
    monkeypatch.setattr(_guess, "THOROUGH", _guess.THOROUGH._replace(layouts=5000))
    reference = normal(*[2] * 10)
    guesses = nl.guess_layout(normal(4096, seed=1), reference)
    assert 5000 <= guesses.tried < 20_000
    assert "none of the first" in guesses.reason
    assert nl.guess_layout(reference.T, reference)[0].layout.order == "F"


def test_refusals():
    with pytest.raises(ValueError, match=r"offset=9 is outside .* 8 bytes"):
        nl.guess_layout(bytes(8), [1, 2], offset=9)
    with pytest.raises(TypeError, match="cannot read a str"):
        nl.guess_layout("dump.bin", [1, 2])
    with pytest.raises(TypeError, match="4 bits are searched, not int2"):
        nl.guess_layout(bytes(8), [1, 2], dtype="int2")


def test_a_packed_reference():
    values = np.random.default_rng(0).integers(-8, 8, (9, 11)).astype("i1")
    reference = nl.asarray(values).to("Ab4a", "int4")
    assert nl.compare(values, reference)
    assert nl.guess_layout(values.T, reference)[0].format == "ba"


def test_one_channel_in_a_block_with_padded_rows_and_planes():
    reference = normal(2, 1, 5, 7)
    gaps = [(2, lambda n: 8 * 8), (1, lambda n: 6 * 8 * 8)]
    best = guessed(reference, reference, "aBcd8b", gaps, dtype="f4")[0]
    assert best.vendors == ("rknn:NC1HWC2,c2=8,pad=h:6,pad=w:8",)


@pytest.mark.parametrize(("shape", "pitch"), [((30, 50), 64), ((3, 21, 37), 43), ((2, 40), 100)])
def test_a_pitched_frame_may_end_with_its_last_element(shape, pitch):
    golden = np.random.default_rng(0).normal(size=shape).astype("f4")
    rows = np.zeros((*shape[:-1], pitch), "f4")
    rows[..., : shape[-1]] = golden
    dump = rows.ravel()[: shape[-1] - pitch].tobytes()
    best = nl.guess_layout(dump, golden)[0]
    read = nl.from_physical(dump, best.layout, dtype=best.dtype, offset=best.offset)
    assert np.array_equal(read, golden)


def test_so_may_a_blocked_one():
    golden = np.random.default_rng(0).normal(size=(1, 16, 5, 7)).astype("f4")
    rows = np.zeros((2, 5, 9, 8), "f4")
    rows[:, :, :7] = golden.reshape(2, 8, 5, 7).transpose(0, 2, 3, 1)
    dump = rows.ravel()[:-16].tobytes()
    best = nl.guess_layout(dump, golden)[0]
    read = nl.from_physical(dump, best.layout, dtype=best.dtype, offset=best.offset)
    assert np.array_equal(read, golden)


@pytest.mark.parametrize(
    ("batch", "channels", "room", "plane", "options"),
    [
        (1, 80, 96, 49, "pad=c:96"),
        (2, 80, 96, 49, "pad=c:96"),
        (1, 1, 32, 49, "pad=c:32"),
        (1, 64, 64, 52, "stride=c:832"),
        (1, 80, 96, 52, "pad=c:96,stride=c:832"),
    ],
)
def test_rknns_spare_blocks_and_padded_planes_are_named(batch, channels, room, plane, options):
    codes = np.random.default_rng(0).integers(-99, 99, (batch, channels, 7, 7), np.int8)
    padded = np.pad(codes.reshape(batch, -1, 49), [(0, 0), (0, room - channels), (0, plane - 49)])
    best = nl.guess_layout(padded.reshape(batch, -1, 16, plane).swapaxes(2, 3).tobytes(), codes)[0]
    assert best.offset is None and f"rknn:NC1HWC2,c2=16,{options}" in best.vendors


def test_a_plain_dump_needs_no_other_dtypes():
    code = """
        import sys
        x = np.random.default_rng(0).random((1, 5, 6, 7), "f4")
        best = nl.guess_layout(x.transpose(0, 2, 3, 1).tobytes(), x)[0]
        print(best.format, "ml_dtypes" in sys.modules)
    """
    assert run_python(code) == "nhwc False"


def test_scales_near_one_are_found():
    reference, gains = normal(1, 3, 16, 16), np.float32([0.99, 1, 1.01])
    best = nl.guess_layout((reference.transpose(0, 2, 3, 1) * gains).tobytes(), reference)[0]
    assert (best.format, best.axis) == ("nhwc", 1)
    np.testing.assert_allclose(best.scales, 1 / gains, 1e-4)
