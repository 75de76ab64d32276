"""Indexing with arrays and masks, and `.flat`, read and write as in NumPy."""

import numpy as np
import pytest

import ndlayout as nl
from tests.support import oracle
from tests.support.arrays import dirty

A = np.arange(3 * 10 * 4, dtype=np.float32).reshape(3, 10, 4)
KEYS = [
    [2, 0, -1],
    (slice(None), [9, 1]),
    ([[0], [2]], ..., [1, 3]),
    (1, None, np.array([3, 8], np.uint8), slice(None, None, -1)),
    ([0, 1], slice(2, 9, 3), [3, 0]),
    A % 7 == 0,
    A[..., 0] > 50,
    (slice(None), A[0, :, 0] > 100),
    True,
    [],
]


@pytest.mark.parametrize("tag", ["cab", "aBc4b"])
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_keys(engine, tag, key):
    x, a = dirty(A, tag), A.copy()
    oracle.assert_same_bits(x[key], a[key])
    for value in -1, -a[key] - 2:
        x[key] = a[key] = value
        oracle.assert_same_bits(x, a)


def test_arrays_as_keys_and_values():
    x, a = dirty(A, "aBc4b"), A.copy()
    for array, make in (x, nl.asarray), (a, np.asarray):
        array[array > 100] = array[make([0]), 0, 1]
        array[:, make([1, 2])] += array[:, make([2, 1])]
        array[make(1)] = 7
    oracle.assert_same_bits(x, a)


def test_updating_a_slice_takes_one_pass(engine):
    x = dirty(A, "aBc4b")

    def update():
        x[:, 1:7] += 1

    assert nl.explain(update).engines == (engine,)
    assert (x - A).sum(axis=(0, 2)).tolist() == [0, *[12] * 6, 0, 0, 0]


def test_a_mask_on_a_slice_leaves_its_neighbours():
    x = nl.ones((2, 16), layout="aB16b")
    part = x[:, :3]
    part[part > 0] = 5
    assert x[1].tolist() == [5] * 3 + [1] * 13


def test_flat_item_and_iteration():
    x, a = dirty(A, "aBc4b"), A.copy()
    assert [float(v) for v in x[0].flat] == a[0].ravel().tolist() and len(x.flat) == a.size
    assert (x.item(47), x.item(1, 2, 3), x.item((2, 0, 0)), x.item(-1)) == (47, 51, 80, 119)
    for key in 5, -1, slice(3, 90, 7), [4, 2], a.ravel() > 110:
        oracle.assert_same_bits(x.flat[key], a.flat[key])
        x.flat[key] = a.flat[key] = 0.5
    x.flat[:7] = a.flat[:7] = [1, 2]
    oracle.assert_same_bits(x, a)
    assert 0.5 in x and -3 not in x


@pytest.mark.parametrize("tag", ["abc", "aBc4b"])
def test_mistakes_write_nothing(tag):
    x = dirty(A, tag)
    for key in [0, 3], (0, [10]), np.ones(4, bool), [0.5], 1.0, "a":
        with pytest.raises(IndexError):
            x[key] = 0
    with pytest.raises(IndexError):
        x.flat[120]
    with pytest.raises(ValueError, match="broadcast"):
        x[[0, 1]] = [1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        x.broadcast_to(x.shape)[[0]] = 0
    oracle.assert_same_bits(x, A)
