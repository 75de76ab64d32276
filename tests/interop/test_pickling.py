import copy
import pickle

import numpy as np
import pytest

import ndlayout as nl
from tests.support import oracle
from tests.support.process import ROOT

A = np.arange(10).reshape(1, 5, 1, 2)


def samples():
    x = nl.asarray(A)
    return [
        x.to("nChw4c", "float32"),
        x[0, :, 0].to("F", "bfloat16"),
        x[0].to("ncnn", "int8"),
        x[0].to("hwc,stride=h:128", "complex64"),
        x.sum(),
        nl.zeros((0, 3), dtype=bool),
    ]


def assert_same(arrays, originals):
    for array, original in zip(arrays, originals, strict=True):
        oracle.assert_same_bits(array, original)
        assert (array.layout, array.layout.format) == (original.layout, original.layout.format)
        array[...] = 0  # it is writable, and its own


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles_keep_values_dtype_and_layout(protocol):
    assert_same(pickle.loads(pickle.dumps(samples(), protocol)), samples())


def test_copies_do_too():
    originals = samples()
    assert_same(list(map(copy.copy, originals)), originals)
    assert_same(copy.deepcopy(originals), samples())


def test_version_1_opens():
    stored = (ROOT / "tests" / "data" / "arrays-v1.pickle").read_bytes()
    assert_same(pickle.loads(stored), samples())


@pytest.mark.parametrize("format", ["C", "nChw4c", "ncnn:batch"])
def test_out_of_band_copies_nothing(format):
    x, buffers = nl.ones((2, 5, 33, 33), dtype="bfloat16", layout=format), []
    stream = pickle.dumps(x, 5, buffer_callback=buffers.append)
    back = pickle.loads(stream, buffers=buffers)
    assert len(stream) < 600 and back.storage.ctypes.data == x.storage.ctypes.data
    with pytest.raises(nl.LayoutError, match="buffer has 3"):
        pickle.loads(stream, buffers=[bytearray(3)])


def test_a_small_view_does_not_carry_its_base():
    frame = np.random.default_rng(0).integers(0, 255, (500, 500, 3), np.uint8)
    x = nl.from_physical(frame, "hwc")
    crop = nl.from_physical(frame[:50, :2], "hwc")
    for view in (
        x[:, ::-100, 3],
        x.to("cHW8h8w")[1:, 3:9, ::99],
        crop,
        x[0, 0, :2].broadcast_to((3, 2)),
    ):
        stream = pickle.dumps(view)
        assert len(stream) < 2000
        back = pickle.loads(stream)
        oracle.assert_same_bits(back, view)
        assert back.layout == view.copy().layout


def test_a_pickle_from_the_future_is_refused():
    restore, state = nl.ones(1).__reduce_ex__(4)
    with pytest.raises(ValueError, match="upgrade"):
        restore(2, *state[1:])
