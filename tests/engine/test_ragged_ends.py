"""Where masks are dear, the last tile overlaps the one before it. No result may show that."""

import numpy as np
import pytest

import ndlayout as nl
from tests.support import oracle
from tests.support.arrays import holding, placed
from tests.support.guard import guarded

# Around the sizes of tiles and of blocks.
EXTENTS = 5, 7, 9, 15, 17, 33, 63, 65, 129, 257, 263, 1025


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("tag", ["cba", "bac"])
def test_every_remainder_is_copied(cpu, dtype, tag):
    rng = np.random.default_rng(0)
    nl.set_num_threads(3)
    for extent in EXTENTS:
        for shape in (extent, 3, 70), (70, 3, extent):
            logical = rng.integers(0, 250, shape).astype(dtype)
            source, _ = holding(rng, logical, "abc")
            buffer = placed(rng, logical.nbytes)
            nl.copyto(nl.from_physical(buffer, tag, shape, dtype), source)
            assert buffer.tobytes() == oracle.pack(logical, tag).tobytes(), shape


@pytest.mark.parametrize("dtype", ["u1", "i4"])
@pytest.mark.parametrize("layout", ["ab", "ba"])
def test_an_update_in_place_happens_once(cpu, dtype, layout):
    rng = np.random.default_rng(0)
    for extent in EXTENTS:
        before, step = rng.integers(1, 100, (2, 37, extent)).astype(dtype)
        x = nl.asarray(before).to(copy=True)
        x += nl.asarray(step).to(layout, copy=True)
        x[:, 1:] *= 3
        expected = before + step
        expected[:, 1:] *= 3
        assert np.array_equal(x, expected), extent


@pytest.mark.parametrize("block", [2, 4, 16])
def test_also_if_only_the_destination_knows_of_its_padding(cpu, block):
    x = nl.ones((1, 1, 7, 37), dtype="float32", layout=f"nChw{block}c")
    same_elements = nl.asarray(x.physical[..., 0])
    nl.add(same_elements, 1, out=x)
    assert np.array_equal(x, np.full(x.shape, 2))


@pytest.mark.parametrize("dtype", ["i4", "i8"])
@pytest.mark.parametrize("channels", [3, 4])
def test_a_long_chain_on_interleaved_channels_stays_within_its_array(cpu, dtype, channels):
    divisors = np.arange(2, 2 + channels, dtype=dtype)
    for pixels in 288, 8192, 8216:
        values = np.arange(pixels * channels, dtype=dtype).reshape(pixels, channels)
        memory = guarded(values.nbytes, at_end=True).view(dtype).reshape(values.shape)
        memory[...] = values
        nl.floor_divide(memory, divisors, out=memory)
        assert np.array_equal(memory, values // divisors)
