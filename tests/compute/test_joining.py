import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.arrays import assert_holds, dirty, disguised, holding
from tests.support.generate import SEEDS, choice


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_pieces(engine, seed):
    rng = np.random.default_rng(seed)
    for _ in range(4):
        shape = generate.shape(rng, most=3000)
        axis, dtype = int(rng.integers(len(shape))), choice(rng, ["f4", "i1", "f8"])
        extents = [choice(rng, [0, 1, 3, 8, 16, 21]) for _ in range(rng.integers(1, 4))]
        shapes = [(*shape[:axis], extent, *shape[axis + 1 :]) for extent in [shape[axis], *extents]]
        values = [generate.values(rng, own, dtype) for own in shapes]
        pieces = [disguised(rng, v) if v.size else v for v in values]
        expected = np.concatenate(values, axis)
        assert_holds(nl.concat(pieces, axis=axis), expected)
        out, _ = holding(rng, np.ones_like(expected), generate.tag(rng, len(shape)))
        assert set(nl.explain(nl.concat, pieces, axis, out).engines) == {engine}
        assert_holds(out, expected)


def test_the_first_piece_gives_the_layout_and_numpy_the_dtype():
    a, b = np.ones((2, 5, 3, 3), np.int8), np.zeros((2, 6, 3, 3), np.float32)
    joined = np.concatenate([dirty(a, "aBcd4b"), b], axis=1)
    assert joined.layout == nl.Layout("nChw4c", (2, 11, 3, 3))
    assert_holds(joined, np.concatenate([a, b], axis=1))
    stacked = np.stack([dirty(a, "aBcd4b"), a * 2])
    assert stacked.layout.format == "abCde4c"
    assert_holds(stacked, np.stack([a, a * 2]))
    assert_holds(nl.concat([dirty(a, "acdb"), b], axis=None), np.concatenate([a, b], axis=None))


def test_many_small_pieces():
    rows = np.arange(600).reshape(200, 3)
    assert_holds(nl.stack(list(rows), axis=1, layout="aB16b"), rows.T)


def test_out_may_hold_the_pieces():
    x = nl.arange(6)
    assert nl.concat([x[3:], x[:3]], out=x).tolist() == [3, 4, 5, 0, 1, 2]


def test_splitting_gives_views():
    a = np.arange(40).reshape(2, 20)
    x = dirty(a, "aB8b")
    for name, where in ("split", 4), ("split", [3, 3, 17, 99]), ("array_split", 3):
        for ours, expected in zip(*(getattr(np, name)(v, where, 1) for v in (x, a)), strict=True):
            oracle.assert_same_bits(ours, expected)
    nl.split(x, 2, axis=-1)[1][...] = 0
    nl.unstack(x)[0][...] = 1
    assert x.tolist() == [[1] * 20, [*range(20, 30), *[0] * 10]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: nl.concat([x, x.T]), ValueError, r"array 1 has shape \(3, 2\)"),
        (lambda x: nl.concat([]), ValueError, "at least one"),
        (lambda x: nl.concat([x], axis=2), np.exceptions.AxisError, "axis 2"),
        (lambda x: nl.concat([x, x], out=x), ValueError, r"\(4, 3\)"),
        (lambda x: nl.concat([x], dtype="int8"), TypeError, "int8"),
        (lambda x: nl.stack([x, x[:1]]), ValueError, "one shape"),
        (lambda x: nl.split(x, 2, 1), ValueError, "array_split"),
        (lambda x: nl.split(x, 0), ValueError, "positive"),
    ],
)
def test_mistakes(call, error, words):
    with pytest.raises(error, match=words):
        call(nl.ones((2, 3)))
