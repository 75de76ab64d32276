"""Every candidate schedule is right, and the machine's description decides among them."""

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._cpu import schedule
from ndlayout._cpu.plan import Plan
from ndlayout._expr import load
from ndlayout._llvm.target import Memory, Target
from tests.support import generate, oracle
from tests.support.arrays import assert_holds, disguised, placed
from tests.support.generate import SEEDS, choice
from tests.support.kernels import forget_calls

WIDE = Target("x86_64-unknown-linux-gnu", "", "", 64, (1, 2, 4, 8), True, registers=32)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_candidate_is_right(cpu, monkeypatch, seed):
    rng, counts = np.random.default_rng([seed, len(cpu), 9]), []

    def any_of(candidates, cost):
        counts.append(len(candidates := list(candidates)))
        return candidates[rng.integers(len(candidates))]

    monkeypatch.setattr(schedule, "_cheapest", any_of)
    forget_calls()
    while sum(count > 1 for count in counts) < 6:
        shape = generate.shape(rng, rng.integers(2, 5), most=60_000)
        values = rng.integers(0, 100, shape).astype(choice(rng, ["u1", "i2", "f4", "f8"]))
        tag, dtype = generate.tag(rng, len(shape)), choice(rng, [values.dtype, "f4", "i2"])
        expected = oracle.pack(values.astype(dtype), tag)
        buffer, x = placed(rng, expected.nbytes), disguised(rng, values)
        nl.copyto(result := nl.from_physical(buffer, tag, shape, dtype), x)
        assert buffer.tobytes() == expected.tobytes()
        result += x.astype(dtype)  # in place, tiles must not overlap
        assert_holds(result, 2 * values.astype(dtype))
    forget_calls()


def tile_for(shape, dtype, target=WIDE):
    """Of a transposition: along the destination's rows, and along the source's."""
    plan = Plan(
        (load(0, np.dtype(dtype)),), [nl.Layout("ab", shape), nl.Layout("ba", shape)], target
    )
    return tuple(dim.size for dim in plan.calls(0)[0].kernel.spec.dims[:2])


def test_a_ragged_side_gets_a_tile_that_wastes_little():
    assert tile_for((1008, 48), "f4") == (16, 16)
    assert tile_for((1008, 17), "f4")[0] < 16


def test_rows_that_would_evict_each_other_are_fewer():
    roomy = WIDE._replace(memory=Memory(first_cache=64 << 10, ways=16))
    assert tile_for((1024, 80), "f4")[0] <= 8 < tile_for((1024, 80), "f4", roomy)[0]
