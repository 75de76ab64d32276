"""New arrays, `to` and `copyto`: what is written, and what never is."""

import numpy as np
import pytest

import ndlayout as nl


def outside_the_elements(x):
    return np.delete(x.storage.view(x.dtype), x.layout.offsets().ravel())


@pytest.mark.parametrize("side", [3, 61])
@pytest.mark.parametrize(
    "format",
    ["nChw16c", "ncnn", "ncnn:pack4", "nhwc,align=h:64,pad=c:8,tail=4096", "nchw,align=w:8"],
)
def test_new_arrays_have_zero_padding_and_gaps_in_reused_memory(engine, format, side):
    shape = (2, 5, side, side)
    options = {"dtype": "float16", "layout": format}
    nbytes = nl.Layout(format, shape, "float16").span * 2
    for make, value in [
        (lambda: nl.empty(shape, **options), None),
        (lambda: nl.zeros(shape, **options), 0),
        (lambda: nl.ones(shape, **options), 1),
        (lambda: nl.full(shape, -2.5, **options), -2.5),
        (lambda: nl.asarray(np.full(shape, 3)).to(format, "float16"), 3),
    ]:
        nl.empty(nbytes, dtype="uint8").storage[:] = 0xFF
        x = make()
        assert not outside_the_elements(x).view("u2").any()
        assert value is None or (np.asarray(x) == value).all()


def test_whole_writes_zero_padding_but_slices_and_gaps_are_left_alone(engine):
    buffer = np.full(2 * 16, np.nan, np.float32)
    x = nl.from_physical(buffer, "Ab4a,align=a:64", (6, 3))
    x[4:] = 1
    assert np.isnan(buffer).sum() == 32 - 6
    nl.copyto(x, 2)
    assert buffer[:12].tolist() == [2] * 12
    assert buffer[16:28].tolist() == [2, 2, 0, 0] * 3
    assert np.isnan(buffer.reshape(2, 16)[:, 12:]).all()


def test_ncnn_channel_gap(engine):
    x = nl.asarray(np.arange(18, dtype=np.float32).reshape(2, 3, 3)).to("ncnn")
    assert x.storage.view(x.dtype)[12] == 9
    assert [x.to(dtype=t).layout.strides[0] for t in ("float32", "float16", "int8")] == [12, 16, 16]


def test_weight_pairs_and_quads(engine):
    weights = nl.asarray([[1, 2], [3, 4], [5, 6]])
    assert weights.to("Ab2a", "bfloat16").physical.ravel().tolist() == [1, 3, 2, 4, 5, 0, 6, 0]
    assert weights.to("Ab4a", "int8").physical.ravel().tolist() == [1, 3, 5, 0, 2, 4, 6, 0]


def test_to_copies_only_when_it_must():
    x = nl.ones((2, 1, 3, 3))
    assert x.to() is x
    assert x.to("nchw", "float64", copy=False) is x
    assert np.shares_memory(x.to("nhwc", copy=False).storage, x.storage)
    assert x.to("nhwc").layout.format == "acdb"
    assert not np.shares_memory(x.to(copy=True).storage, x.storage)
    for arguments in [("nChw4c",), (None, "float32")]:
        with pytest.raises(ValueError, match="needs a copy"):
            x.to(*arguments, copy=False)


def test_a_slice_never_passes_its_neighbours_off_as_padding():
    part = nl.ones((1, 16, 2, 2), layout="nChw16c")[:, :3]
    assert part.to("nChw16c").physical.sum() == 12
    with pytest.raises(nl.LayoutError, match="no format"):
        _ = part.physical


def test_to_any_layout_that_gives_each_element_a_place(engine):
    x = nl.asarray(np.arange(1.0, 7).reshape(2, 3))
    for layout in nl.Layout.strided((2, 3), (-7, 2), 9), nl.Layout("Ab4a", (9, 3))[3:5]:
        y = x.to(layout)
        assert np.array_equal(y, x)
        assert not outside_the_elements(y).any()


def test_copyto_broadcasts_and_casts(engine):
    target = np.zeros((2, 5, 3), np.int16)
    nl.copyto(target[::-1], nl.asarray([[[[1.9], [2], [3], [4], [1e9]]]]).to("abCd4c"))
    assert (target == np.array([[1], [2], [3], [4], [32767]])).all()


def test_bad_writes_change_nothing(engine):
    target = np.zeros((2, 3))
    frozen = target.view()
    frozen.flags.writeable = False
    for destination, source, error, message in [
        (frozen, 1, ValueError, "copyto: .*read-only"),
        (nl.asarray(frozen)[0], 1, ValueError, "read-only"),
        (nl.asarray(target).broadcast_to((2, 3)), 1, ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(target, (2, 3), (8, 8)), 1, ValueError, "overlaps itself"),
        (target, np.ones((3, 2)), ValueError, r"\(3, 2\) to \(2, 3\)"),
        (target[:0], np.ones(2), ValueError, "broadcast"),
        (target, "text", TypeError, "not supported"),
        ([0], 1, TypeError, "an ndarray or a tensor"),
    ]:
        with pytest.raises(error, match=message):
            nl.copyto(destination, source)
    assert not target.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nl.empty((2**32, 2**32)), "too large"),
        (lambda: nl.zeros(2**61), "limit"),
        (lambda: nl.ones(1, dtype="u1").broadcast_to(2**62).to(dtype="f8"), "limit"),
        (lambda: nl.ones((2, 2), layout="nchw"), "ones: .*for 4 axes, not 2"),
        (lambda: nl.ones((2, 2)).to("nchw"), "to: .*for 4 axes, not 2"),
        (lambda: nl.ones((2, 2)).to(nl.Layout("C", (4,))), "does not fit shape"),
        (lambda: nl.ones(2, device="gpu"), "device"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_small_copy_between_overlapping_steps():
    """NumPy's own assignment gets this wrong."""
    x = nl.arange(24)
    x[::2][:8] = x[:8]
    assert x[::2][:8].tolist() == list(range(8))


@pytest.mark.parametrize(
    "flat", [nl.Array.ravel, np.ravel, lambda x: x.reshape(-1), lambda x: nl.reshape(x, (6, 4))]
)
def test_a_write_to_a_reshaped_copy_of_a_blocked_array_is_refused(flat):
    x = nl.zeros((4, 6), layout="aB4b")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"read-only.*\.flat"):
            flat(x)[:5] = 1
    for copy in x.flatten(), x.flatten("K"), x.reshape(-1, copy=True):
        copy[:5] = 2
    x.flat[:5] = 1
    assert x.sum() == 5
