import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.views import random_view


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_views_read_and_write_as_numpy_does(engine, seed):
    rng = np.random.default_rng(seed)
    for _ in range(40 if engine == "jit" else 150):
        shape = generate.shape(rng, most=3000)
        tag = generate.tag(rng, len(shape))
        numbers = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        buffer = oracle.pack(numbers, tag, -1)
        view, expected = nl.from_physical(buffer, tag, shape), numbers
        for _ in range(rng.integers(1, 5)):
            name, args, theirs = random_view(rng, view.shape)
            view, expected = getattr(view, name)(*args), theirs(expected, *args)
        oracle.assert_same_bits(view, expected)
        assert np.array_equal(view.storage.view("i4")[view.layout.offsets()], expected)
        if not (view.storage.flags.writeable and np.shares_memory(view.storage, buffer)):
            continue

        owned_padding = view.layout._form.padded_size - view.size
        view[...] = -2 - expected
        after = numbers.copy()
        after.flat[expected.ravel()] = -2 - expected.ravel()
        changed = buffer != oracle.pack(after, tag, -1)
        assert changed.sum() == owned_padding
        assert not buffer[changed].any()
        assert not oracle.pack(np.ones(shape, bool), tag)[changed].any()


def test_functions_are_the_methods():
    logical = np.arange(30).reshape(2, 1, 5, 3)
    x = nl.asarray(logical).to("abCd4c")
    for name, args in [
        ("permute_dims", [(2, 0, 3, 1)]),
        ("transpose", []),
        ("moveaxis", [0, -1]),
        ("flip", []),
        ("squeeze", [1]),
        ("expand_dims", [-1]),
        ("broadcast_to", [(2, 2, 4, 5, 3)]),
        ("reshape", [(2, 5, -1)]),
    ]:
        view = getattr(nl, name)(x, *args)
        assert np.array_equal(view, getattr(np, name)(logical, *args))
        assert np.shares_memory(view.storage, x.storage)
    assert x.T.shape == x.transpose(3, 2, 1, 0).shape == (3, 5, 1, 2)


@pytest.mark.parametrize("order", "CF")
def test_reshape_copies_when_it_must_or_is_told_to(order):
    logical = np.arange(30).reshape(2, 5, 3)
    x = nl.asarray(logical).to("aBc4b")
    merged = x.reshape(10, 3, order=order)
    assert np.array_equal(merged, logical.reshape(10, 3, order=order))
    assert merged.layout == nl.Layout("C", (10, 3))
    assert not np.shares_memory(x.reshape(x.shape, order=order, copy=True).storage, x.storage)
    with pytest.raises(ValueError, match="cannot view"):
        x.reshape(10, 3, order=order, copy=False)


def test_a_single_element_is_a_copy_so_that_swapping_works():
    x = nl.asarray([1, 2, 3]).to("A2a")
    x[0], x[2] = x[2], x[0]
    assert [int(element) for element in x] == [3, 2, 1]
    x[1, ...][...] = 9
    assert x[1] == 9


def test_subarrays_are_a_lazy_sequence_of_views():
    logical = np.arange(1, 25).reshape(2, 3, 4)
    x = nl.asarray(logical).to("aBc2b")
    assert [s.tolist() for s in x.subarrays((2, 0))] == [logical[:, k].tolist() for k in range(3)]
    assert [s.shape for s in x.subarrays(1, keepdims=True)[-2:]] == [(1, 3, 1)] * 2
    x.subarrays((1, 2))[0][...] = 0
    x.subarrays(())[-1][...] = 0
    assert np.asarray(x).sum() == logical[1].sum() - 24
    assert nl.zeros((5, 4, 1)).subarrays((0, 1))[0].shape == (5, 4)
    assert len(x.broadcast_to((10**12, 2, 3, 4)).subarrays(-1)) == 6 * 10**12
    with pytest.raises(IndexError, match="there are 2"):
        x.subarrays((1, 2))[2]
