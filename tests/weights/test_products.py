"""Products on packed weights, against decoding and a product in float64."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch

import ndlayout as nl
from ndlayout._llvm.target import Memory
from ndlayout._program import engines
from ndlayout._symbols import peek
from ndlayout.weights import encode, wrap
from ndlayout.weights._schemes import _FAMILIES
from tests.support import oracle
from tests.support.generate import SEEDS
from tests.support.kernels import forget_calls, python_calls
from tests.support.products import (
    SCHEMES,
    at_guard,
    error,
    expected,
    guarded_weight,
    ragged_shape,
    random_weight,
    rounded_as_ggml,
    seeded,
)

pytestmark = pytest.mark.usefixtures("quiet_oracle")

BOUND = 2**-18  # what ordinary inputs reach; the manual's is 2**-12
# Tokens, activations, and whether it is x @ w: each takes another kernel.
WAYS = [(1, None, False), (1, "int8", False), (2, None, False), (15, "int8", False)]
WAYS += [(59, None, False), (7, None, True)]


def check(scheme, way, rng):
    (tokens, activations, along_rows), at_end = way, rng.random() < 0.75
    w = guarded_weight(random_weight(scheme, ragged_shape(scheme, rng), rng), at_end)
    inner, outer = w.shape if along_rows else w.shape[::-1]
    x = at_guard(rng.standard_normal((tokens, inner), np.float32), at_end)
    out = at_guard(np.full((tokens, outer), np.nan, np.float32), at_end)
    assert (
        w.matmul(x, out=out) if along_rows else w.linear(x, activations=activations, out=out)
    ) is out
    wanted = expected(w, x, along_rows=along_rows)
    if activations:  # ours differs from ggml's by its rounding of the scale
        assert rms(out - wanted) < 1.1 * rms(expected(w, rounded_as_ggml(x)) - wanted) * (
            1.5 if tokens == 1 else 1
        )
    else:
        assert error(out, wanted) < BOUND


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_on_ragged_shapes(jit, scheme):
    check(scheme, WAYS[SCHEMES.index(scheme) % len(WAYS)], seeded(scheme))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_on_each_cpu(cpu, scheme):
    """Each CPU takes another way; with 24 seeds, all take all."""
    first = SCHEMES.index(scheme) + {"native": 3, "haswell": 1, "cortex-a53": 1}.get(cpu, 2)
    for seed in range(max(SEEDS // 4, 1)):
        check(scheme, WAYS[(first + seed) % len(WAYS)], seeded(scheme, cpu, seed))


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("scheme", ["gguf:Q4_0", "compressed-tensors:bits=8,sym=0,group=16"])
def test_every_kernel(cpu, scheme, way):
    check(scheme, way, seeded(scheme))


@pytest.mark.parametrize("way", WAYS[:4], ids=str)
@pytest.mark.parametrize("scheme", ["gguf:Q4_K", "compressed-tensors:bits=8,sym=0,group=16"])
def test_bits_do_not_depend_on_how_rows_are_fetched(jit, monkeypatch, scheme, way):
    (tokens, activations, _), rng, results = way, seeded(scheme), []
    w = guarded_weight(random_weight(scheme, (333, 512), rng), True)
    x = rng.standard_normal((tokens, 512), np.float32)
    for follows_streams in True, False:
        monkeypatch.setattr(Memory, "follows_streams", follows_streams)
        forget_calls()
        results.append(np.asarray(w.linear(x, activations=activations)))
    oracle.assert_same_bits(*results)
    assert error(results[0], expected(w, x)) < (2**-6 if activations else BOUND)


@pytest.mark.parametrize("scheme", SCHEMES[::3])
def test_without_kernels(set_variable, scheme):
    set_variable("NDLAYOUT_ENGINE", "numpy")
    check(scheme, WAYS[-1 - SCHEMES.index(scheme) % 2], seeded(scheme))


@pytest.mark.parametrize(
    "scheme", [s for s in _FAMILIES if s.startswith(("gguf", "g", "a", "mlx"))][::4]
)
def test_codes_are_multiplied_as_integers(jit, scheme):
    w = random_weight(scheme, (32, 256), seeded())
    text = str(nl.explain(w.linear, np.ones(256, "f4"), activations="int8"))
    assert "8-bit integers" in text or scheme == "mlx:mxfp8"


@pytest.mark.parametrize("codes", [0, 255], ids=["lowest", "highest"])
@pytest.mark.parametrize("scheme", ["gguf:Q4_0", "gguf:Q6_K", "gguf:Q8_0", "gguf:IQ4_NL"])
def test_the_largest_sums_do_not_overflow(cpu, scheme, codes):
    w = encode(np.tile(np.float32([1, -1]), (16, 128)), scheme)
    blocks = w.tensors["data"].reshape(
        16, -1, 210 if "K" in scheme else 34 if "8" in scheme else 18
    )
    blocks[..., slice(192) if "K" in scheme else slice(2, None)] = codes ^ (128 * ("8" in scheme))
    for x in np.ones((1, 256), "f4"), -np.ones((1, 256), "f4"):
        wanted = expected(w, x)
        assert abs(w.linear(x, activations="int8") - wanted).max() <= 1e-5 * (
            abs(w.decode()).sum(1).max()
        )


@pytest.mark.parametrize("tokens", [1, 2, 50])
@pytest.mark.parametrize("scheme", ["gguf:Q4_0", "gptq:group=64"])
def test_outliers_keep_the_bound_even_where_their_weights_are_zero(cpu, scheme, tokens):
    rng = seeded()
    values, x = rng.standard_normal((32, 1024), "f4"), rng.standard_normal((tokens, 1024), "f4")
    outliers = rng.choice(1024, 40, replace=False)
    values[:, outliers], x[:, outliers] = 0, 1000 * np.sign(x[:, outliers])
    w = encode(values, scheme)
    assert not w.decode()[:, outliers].any()
    assert error(w.linear(x), expected(w, x)) < 2**-12


@pytest.mark.parametrize(("tokens", "activations"), [(1, None), (2, None), (9, "int8"), (50, None)])
@pytest.mark.parametrize("scheme", ["gguf:Q4_0", "gptq:group=64"])
def test_nan_and_infinity_propagate(cpu, scheme, tokens, activations):
    w, rng = random_weight(scheme, (32, 1024), seeded()), seeded(1)
    for odd in np.nan, np.inf, -np.inf:
        x = rng.standard_normal((tokens, 1024), "f4")
        x[-1, rng.integers(1024)] = odd
        result, wanted = np.asarray(w.linear(x, activations=activations)), expected(w, x)
        np.testing.assert_array_equal(result[-1], wanted[-1])
        assert np.isfinite(result[:-1]).all()
    next(t for name, t in w.tensors.items() if name in ("data", "scales")).view("f2")[0, 0] = np.nan
    result = w.linear(np.zeros((tokens, 1024), "f4"), activations=activations)
    assert np.isnan(result[:, 0]).all() and not result[:, 1:].any()


@pytest.mark.parametrize("scheme", ["gguf:Q6_K", "nvfp4"])
def test_one_infinity_among_several_groups_of_a_block(jit, scheme):
    w, x = random_weight(scheme, (32, 256), seeded()), np.ones((1, 256), "f4")
    x[0, 20] = np.inf
    np.testing.assert_array_equal(w.linear(x), expected(w, x))


def test_a_g_idx_that_was_changed_is_checked(jit):
    w = random_weight("gptq:group=32 shuffled", (32, 128), seeded())
    w.tensors["g_idx"][5] = 1 << 30
    with pytest.raises(IndexError, match="g_idx has 1073741824, but the weight has 4 groups"):
        w.linear(np.ones(128, "f4"))


@pytest.mark.parametrize("way", ["one token", "x @ w", "experts"])
def test_there_are_tasks_for_64_threads(jit, way):
    nl.set_num_threads(64)
    rng = seeded()
    shape = {"one token": (4096, 4096), "x @ w": (512, 1024), "experts": (16, 256, 1024)}[way]
    w, x = random_weight("gguf:Q4_0", shape, rng), rng.standard_normal((512, 4096), "f4")
    if way == "experts":
        ids = np.arange(16)[::-1]
        call, x = lambda w, x: w.linear(x, experts=ids), x[:16, :1024]
        wanted = expected(w, x, experts=ids)
    elif way == "x @ w":
        call, x, wanted = lambda w, x: x @ w, x[:, :512], expected(w, x[:, :512], along_rows=True)
    else:
        call, x, wanted = lambda w, x: w.linear(x), x[:1], expected(w, x[:1])
    assert int(re.search(r"in (\d+) tasks", str(nl.explain(call, w, x)))[1]) >= 64
    assert error(call(w, x), wanted) < BOUND


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_tiny_and_huge_activations(jit, size):
    w = random_weight("gguf:Q4_0", (32, 1024), seeded())
    x = seeded().standard_normal((3, 1024), "f4") * np.float32(size)
    assert error(w.linear(x), expected(w, x)) < BOUND


@pytest.mark.parametrize("activations", [None, "int8"])
def test_bits_do_not_depend_on_threads(jit, activations):
    rng = seeded()
    w = random_weight("gguf:Q4_0", (1000, 2048), rng)
    for tokens in 1, 5, 300:
        x, results = rng.standard_normal((tokens, 2048), "f4"), set()
        for threads in 1, 2, 7:
            nl.set_num_threads(threads)
            results.add(
                (w.linear(x, activations=activations).tobytes(), w.matmul(x[:, :1000]).tobytes())
            )
        assert len(results) == 1
        assert error(w.linear(x, activations=activations), expected(w, x)) < (
            0.01 if activations else BOUND
        )
        assert error(w.matmul(x[:, :1000]), expected(w, x[:, :1000], along_rows=True)) < BOUND


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_narrow_activations_are_rounded_once(engine, dtype):
    rng = seeded()
    w = random_weight("compressed-tensors", (40, 201), rng)
    for product, inner in (w.linear, 201), (w.matmul, 40):
        x = rng.standard_normal((2, inner)).astype(dtype)
        wide = product(x, out=np.empty((2, 241 - inner), "f4"))
        assert error(wide, expected(w, x, along_rows=inner == 40)) < BOUND
        oracle.assert_same_bits(product(x), wide.astype(dtype))


def test_any_leading_axes_and_layouts(engine):
    rng = seeded()
    w = random_weight("gguf:Q4_0", (24, 64), rng)
    x, bias = rng.standard_normal((2, 3, 5, 64), "f4"), rng.standard_normal(24)
    views = [x, x[0, 0, 0], x[:, ::-1, 1:], x[0, 0, ::-2], x.transpose(2, 0, 1, 3), x[..., ::-1]]
    views += [np.broadcast_to(x[0, 0, 0], (3, 64)), np.broadcast_to(x[0, 0, :, :1], (5, 64))]
    for view in *views, nl.asarray(x).to("nChw8c"), torch.from_numpy(x):
        assert error(w.linear(view, bias[::-1]), expected(w, view, bias[::-1])) < BOUND
    for out in (
        nl.empty((2, 3, 5, 24), dtype="f4", layout="nhwc"),
        np.empty((2, 3, 5, 48))[..., ::2],
    ):
        assert error(w.linear(x, out=out), expected(w, x)) < BOUND
    assert w.linear(x[:, :0], bias).shape == (2, 0, 5, 24)


def test_the_result_may_overwrite_its_operands(engine):
    rng = seeded()
    w, x = random_weight("gguf:Q4_0", (64, 64), rng), rng.standard_normal((40, 64), "f4")
    wanted = expected(w, x, x[3])
    assert error(w.linear(x, x[3], out=x), wanted) < BOUND


@pytest.mark.parametrize("rows", [1, 15, 16])
@pytest.mark.parametrize("scheme", ["gguf:Q4_K", "bnb:nf4,block=100"])
def test_few_rows_and_blocks_that_span_rows(engine, scheme, rows):
    rng = seeded()
    w, x = random_weight(scheme, (rows, 256), rng), rng.standard_normal((20, 256), "f4")
    assert error(w.linear(x).T, expected(w, x).T) < BOUND
    assert error(x[:, :rows] @ w, expected(w, x[:, :rows], along_rows=True)) < BOUND


def test_strided_tensors(jit):
    rng = seeded()
    for scheme in "gguf:Q4_0", "int8:block=1x32":
        whole, x = random_weight(scheme, (70, 256), rng), rng.standard_normal((2, 128), "f4")
        tensors = {name: t[::-2, : t.shape[1] // 2] for name, t in whole.tensors.items()}
        w = wrap(scheme, tensors, (35, 128))
        assert error(w.linear(x), expected(w, x)) < BOUND


def test_operators():
    rng = seeded()
    w, x = random_weight("gguf:Q4_0", (24, 64), rng), rng.standard_normal((3, 64), "f4")
    y, g = w.linear(x), x[:, :24]
    for kind in np.asarray, nl.asarray, torch.from_numpy:
        oracle.assert_same_bits(kind(x) @ w.T, y)
        oracle.assert_same_bits(w @ kind(x.T), y.T)
        oracle.assert_same_bits(kind(g) @ w, w.matmul(g))
        oracle.assert_same_bits(w.T @ kind(g.T), w.matmul(g).T)
    assert (w @ x[0]).shape == (24,) and w.T.shape == (64, 24)


# Experts


@pytest.mark.parametrize(
    "scheme", ["gguf:Q4_0", "compressed-tensors:sym=0", "modelopt:nvfp4", "fp8:block=16x32"]
)
@pytest.mark.parametrize("tokens", [1, 9])
def test_experts(engine, scheme, tokens):
    rng = seeded(scheme)
    w = guarded_weight(random_weight(scheme, (5, 22, 128), rng), at_end=True)
    x, bias = rng.standard_normal((tokens, 1, 128), "f4"), rng.standard_normal((5, 22), "f4")
    experts = rng.choice([0, 1, 4], (tokens, 2))
    y = w.linear(x, bias, experts=experts)
    assert error(y, expected(w, x, bias, experts)) < BOUND
    assert error(w.matmul(y, experts=experts), expected(w, y, None, experts, True)) < BOUND


def test_many_tokens_for_one_expert_and_a_stack_without_indices(engine):
    rng = seeded()
    w, x = random_weight("gguf:Q4_0", (2, 40, 64), rng), rng.standard_normal((700, 64), "f4")
    for experts in (rng.random(700) < 0.9).astype("u1"), 1:
        wanted = expected(w, x, x[0, :40], experts)
        assert error(w.linear(x, x[0, :40], experts=experts), wanted) < BOUND
    for tokens in x[0], x[:5], x[:30].reshape(3, 2, 5, 64):
        assert error(tokens @ w.mT, expected(w, tokens)) < BOUND
    few = random_weight("gguf:Q4_0", (3, 4, 64), rng)
    assert error(few.linear(x[:2], experts=[2, 0]), expected(few, x[:2], None, [2, 0])) < 2**-12


@pytest.mark.parametrize("index", [3, -1, 1 << 40])
def test_an_expert_out_of_range_is_named_and_nothing_is_written(engine, index):
    w, out = random_weight("gguf:Q4_0", (3, 16, 32), seeded()), np.zeros((2, 16), "f4")
    for _ in range(3):
        w.linear(np.ones((2, 32), "f4"), experts=np.array([0, 2]), out=out.copy())
    with pytest.raises(IndexError, match=f"expert {index} is out of range: the weight has 3"):
        w.linear(np.ones((2, 32), "f4"), experts=np.array([0, index]), out=out)
    assert not out.any()


# Calls


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda w, s, x: w.linear(x[:, :31]), ValueError, r"\(2, 31\).*\(16, 32\) needs .* of 32"),
        (lambda w, s, x: x[:, :16] @ w.T, ValueError, "for its 16, use x @ w$"),
        (lambda w, s, x: x @ w, ValueError, "for its 32, use x @ w.T"),
        (lambda w, s, x: w.linear(x[0, 0]), ValueError, r"x has shape \(\)"),
        (lambda w, s, x: w.linear(x.astype("f8")), TypeError, "x is float64; cast it"),
        (lambda w, s, x: w.linear(x, x[0]), ValueError, r"bias has shape \(32,\).* needs \(16,\)"),
        (lambda w, s, x: w.linear(x, activations="int4"), ValueError, "'int4' must be None or"),
        (lambda w, s, x: w.linear(x, out=x), ValueError, r"destination has shape \(2, 32\)"),
        (lambda w, s, x: w.linear(x, experts=[0, 0]), ValueError, r"\(experts, out, in\)"),
        (lambda w, s, x: s.linear(x, experts=[0.0, 1.0]), TypeError, "experts is float64"),
        (lambda w, s, x: s.linear(x, experts=[[0, 1, 2]] * 2), ValueError, r"x\[..., None, :\]"),
        (lambda w, s, x: s.T, ValueError, "a stack has .mT"),
        (lambda w, s, x: encode(x[0], "gguf:Q4_0").linear(x), ValueError, r"not \(out, in\)"),
    ],
)
def test_errors(call, kind, text):
    w, stack = (random_weight("gguf:Q4_0", shape, seeded()) for shape in [(16, 32), (3, 16, 32)])
    with pytest.raises(kind, match=text):
        call(w, stack, np.ones((2, 32), "f4"))


def test_in_a_fused_function(engine):
    rng = seeded()
    up, down = (random_weight("gguf:Q4_0", shape, rng) for shape in [(96, 64), (64, 96)])
    x = rng.standard_normal((2, 3, 64), "f4")
    hidden = np.maximum(expected(up, x * 2), 0)

    def block(x, up, down):
        return x + down.linear(nl.maximum((x * 2) @ up.T, 0))

    for result in nl.fuse(block)(x, up, down), nl.fuse(lambda x: block(x, up, down))(x):
        assert error(result, x + expected(down, hidden)) < BOUND


def test_repeated_calls_and_new_token_counts_enter_no_python(jit):
    w, other = (random_weight("gguf:Q4_0", (64, 256), seeded(n)) for n in range(2))
    xs = [nl.ones((tokens, 256), dtype="f4") for tokens in range(60, 80)]
    forget_calls()
    for x in xs[:10]:
        w.linear(x)
    assert [python_calls(lambda: other.linear(x)) for x in xs[9:]] == [[]] * 11  # noqa: B023
    assert error(other.linear(xs[-1]), expected(other, xs[-1])) < BOUND


@pytest.mark.parametrize("scheme", ["gguf:Q4_0", "gptq", "awq", "mlx:bits=6", "bnb:nf4"])
def test_no_copy_of_the_weight_is_made(jit, monkeypatch, scheme):
    w, sizes = random_weight(scheme, (512, 1024), seeded()), []

    def measured(*args, compile_program=engines.compile_program):
        sizes.append(peek((executable := compile_program(*args)).workspace_bytes))
        return executable

    forget_calls()
    monkeypatch.setattr(engines, "compile_program", measured)
    w.linear(np.ones(1024, "f4"))
    assert 0 < max(sizes) < w.nbytes / 20


def test_a_mapped_file(tmp_path):
    nl.save(tmp_path / "m.gguf", {"w": random_weight("gguf:Q4_0", (300, 1024), seeded())})
    w, x = nl.load(tmp_path / "m.gguf", mmap=True)["w"], seeded().standard_normal((2, 1024), "f4")
    assert not w.tensors["data"].flags.writeable and error(w.linear(x), expected(w, x)) < BOUND
