"""A layout's views and index maths, against NumPy on its table of offsets."""

import itertools

import numpy as np
import pytest
from numpy.exceptions import AxisError

from ndlayout import Layout, LayoutError
from tests.support import generate
from tests.support.views import random_view, regrouped


def random_layouts(seed, count, most=300):
    """Each with the table that NumPy's own views make of the first one's offsets."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape = generate.shape(rng, rng.integers(0, 5), most)
        options = generate.choice(rng, ["", "", ",align=a:64", ",pad=a:140"]) if shape else ""
        layout = Layout(generate.tag(rng, len(shape)) + options, shape, "float32")
        table = layout.offsets()
        for _ in range(rng.integers(5)):
            name, args, theirs = random_view(rng, layout.shape)
            try:
                view = getattr(layout, name)(*args)
            except LayoutError:
                assert name == "reshape"
                continue
            assert view.span <= layout.span
            layout, table = view, theirs(table, *args)
        yield rng, layout, table


def test_chains_of_views_move_offsets_as_numpy_moves_elements():
    for _, layout, table in random_layouts(0, 3000):
        assert layout.shape == table.shape
        assert np.array_equal(layout.offsets(), table), layout
        assert layout.span > table.max(initial=-1)
        if layout.format and layout.size:
            fresh = Layout(layout.format, layout.shape, "float32")
            assert np.array_equal(fresh.offsets(), table - table.min())


def test_offset_and_index_are_inverse():
    for rng, layout, table in random_layouts(1, 500):
        present = set(table.flat)
        for offset in [-1, layout.span, *rng.integers(0, layout.span + 1, 15), *list(present)[:15]]:
            index = layout.index(offset)
            assert (index is not None) == (offset in present), (layout, offset)
            assert index is None or table[index] == layout.offset(index) == offset


def test_facts_follow_from_the_offsets():
    for _, layout, table in random_layouts(2, 1500):
        assert layout.overlaps_itself == (len(np.unique(table)) < table.size), layout
        for order in "CF":
            steps = set(np.diff(table.ravel(order)).tolist()) or {1}
            assert layout.element_stride(order) == (min(steps) if len(steps) == 1 else None)
            assert layout.is_contiguous(order) == (steps == {1})
        assert layout.order in ([o for o in "CF" if layout.is_contiguous(o)] or [None])


def test_arbitrary_strides():
    rng = np.random.default_rng(3)
    for _ in range(500):
        shape, strides = rng.integers(1, 5, 3), rng.integers(-9, 10, 3)
        layout = Layout.strided(shape, strides, 100)
        table = 100 + np.tensordot(strides, np.indices(shape), 1)
        assert np.array_equal(layout.offsets(), table)
        assert layout.overlaps_itself == (len(np.unique(table)) < table.size)
        found = {offset: layout.index(offset) for offset in range(table.min(), layout.span)}
        assert (
            {table[i] for i in found.values() if i}
            == {o for o in found if found[o]}
            == set(table.flat)
        )


def test_same_mapping_is_equality_of_offsets():
    rng, agreed = np.random.default_rng(4), 0
    for _ in range(1500):
        shape = tuple(rng.choice([1, 2, 4, 8, 9], 2))
        a, b = (Layout(generate.tag(rng, 2), shape)[:: rng.choice([1, 1, -1])] for _ in range(2))
        assert a.same_mapping(b) == np.array_equal(a.offsets(), b.offsets())
        agreed += a.same_mapping(b)
    assert agreed > 100


@pytest.mark.parametrize("order", "CF")
def test_strided_reshape_is_a_view_exactly_when_numpy_says_so(order):
    rng = np.random.default_rng(5)
    for _ in range(1500):
        shape = tuple(rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5)))
        key, axes = generate.key(rng, shape), None if rng.random() < 0.5 else ...
        layout, table = Layout("C", shape)[key], np.arange(np.prod(shape)).reshape(shape)[key]
        if axes is None:
            layout, table = layout.T, table.T
        target = regrouped(rng, table.shape)
        try:
            expected = np.reshape(table, target, order=order, copy=False)
        except ValueError:
            with pytest.raises(LayoutError, match="cannot view"):
                layout.reshape(target, order)
        else:
            assert np.array_equal(layout.reshape(target, order).offsets(), expected)


def test_reshape_keeps_untouched_blocks_and_their_padding():
    assert Layout("nChw16c", (2, 20, 3, 5)).reshape((2, 20, -1)) == Layout("nCw16c", (2, 20, 15))
    assert Layout("nChw16c", (1, 1, 3, 5)).reshape((1, 15)) == Layout("Cw16c", (1, 15))
    assert Layout("Chw4c", (6, 3, 5))[None] == Layout("nChw4c", (1, 6, 3, 5))
    assert Layout("C", (6,)).reshape((1, 2, 1, 3, 1)).strides == (6, 3, 3, 1, 1)
    with pytest.raises(LayoutError, match="blocked"):
        Layout("nChw16c", (2, 32, 3, 5)).reshape((2, 2, 16, 15))


def test_views_cost_nothing_at_any_size():
    layout = Layout("nChw16c", (2**10, 2**30 + 5, 2**10, 2**10))
    view = layout[5, 3::7, ::-1].T.flip(2).expand_dims(0).broadcast_to((3, 1024, 1024, 153391690))
    index = (2, 1000, 17, 123456789)
    assert view.offset(index) == layout.offset((5, 3 + 7 * (153391689 - index[3]), 1006, 1000))
    assert view[0].index(view.offset(index)) == index[1:]
    assert not view[0].overlaps_itself


@pytest.mark.parametrize("order", "CF")
def test_linear_indices(order):
    layout = Layout("aBc4b", (2, 5, 3))
    for linear in range(layout.size):
        index = layout.unravel_index(linear, order)
        assert index == np.unravel_index(linear, layout.shape, order)
        assert layout.ravel_index(index, order) == linear


def test_subarrays():
    for rng, layout, table in random_layouts(6, 400):
        axes = rng.permutation(layout.ndim)[: rng.integers(layout.ndim + 1)].tolist()
        others = [axis for axis in range(layout.ndim) if axis not in axes]
        first, offsets = layout.subarrays(axes)
        assert first.shape == tuple(layout.shape[axis] for axis in sorted(axes))
        expected = table.transpose(others + sorted(axes)).reshape(len(offsets), *first.shape)
        assert np.array_equal(np.add.outer(offsets, first.offsets()), expected)
        kept, _ = layout.subarrays(axes, keepdims=True)
        assert kept.squeeze(others).same_mapping(first)


@pytest.mark.parametrize(
    ("small", "axes"),
    [((4, 3), None), ((1, 2, 1), None), ((), None), ((2,), (0,)), ((3, 2), (2, 1))],
)
def test_tiling_maps_both_ways(small, axes):
    large = Layout("aBc4b", (2, 12, 6))[:, 1:9]
    numbers = np.arange(np.prod(small, dtype=int)).reshape(small)
    placed = numbers.reshape((1,) * (3 - len(small)) + small)
    if axes:
        placed = np.moveaxis(placed, range(3 - len(small), 3), axes)
    tiled = np.tile(placed, np.array(large.shape) // placed.shape)
    for index in itertools.product(*map(range, large.shape)):
        assert numbers[large.tile_index(small, index, axes=axes)] == tiled[index]
    for index in itertools.product(*map(range, small)):
        served = large.offsets()[tiled == numbers[index]]
        assert np.array_equal(large.tile_offsets(small, index, axes=axes), served)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[2], IndexError, "index 2 is out of bounds for axis 0 with size 2"),
        (lambda a: a[0, -21], IndexError, "-21.*axis 1 with size 20"),
        (lambda a: a[0, 0, 0, 0], IndexError, "too many indices"),
        (lambda a: a[..., ...], IndexError, "single ellipsis"),
        (lambda a: a[1.0], IndexError, "only integers"),
        (lambda a: a[True], IndexError, "only integers"),
        (lambda a: a[[0, 1]], IndexError, "only integers"),
        (lambda a: a[::0], ValueError, "step cannot be zero"),
        (lambda a: a[:1.5], TypeError, "slice indices"),
        (lambda a: a.offset((0, 20, 0)), IndexError, "20"),
        (lambda a: a.offset((0, 0)), IndexError, "2 entries"),
        (lambda a: a.unravel_index(120), ValueError, "120"),
        (lambda a: a.transpose((0, 0, 1)), ValueError, r"repeated axis in \(0, 0, 1\)"),
        (lambda a: a.transpose((0, 1)), ValueError, "all 3"),
        (lambda a: a.transpose((0, 1, 3)), AxisError, "axis 3"),
        (lambda a: a.moveaxis((0, 1), 2), ValueError, "same number"),
        (lambda a: a.squeeze(1), ValueError, "not equal to one"),
        (lambda a: a.expand_dims(4), AxisError, "axis 4"),
        (lambda a: a.expand_dims(range(30)), LayoutError, "limit is 32"),
        (lambda a: a.broadcast_to((2, 21, 3)), ValueError, r"\(2, 20, 3\) to \(2, 21, 3\)"),
        (lambda a: a.reshape((7, -1)), ValueError, "120 elements"),
        (lambda a: a.reshape((-1, -1)), ValueError, "one unknown"),
        (lambda a: a.reshape(120, "K"), ValueError, "'K'"),
        (lambda a: a.subarrays((1, -2)), ValueError, "repeated"),
        (lambda a: a.tile_index((7, 3), (0, 0, 0)), LayoutError, "does not tile"),
    ],
)
def test_errors_are_numpys_kinds(call, error, message):
    with pytest.raises(error, match=message):
        call(Layout("aBc16b", (2, 20, 3)))
