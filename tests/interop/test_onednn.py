"""oneDNN's descriptors against its own reorder, and its layers against PyTorch."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ndlayout as nl
from tests.support import dnnl
from tests.support.arrays import dirty
from tests.support.peers import require_onednn
from tests.support.process import ROOT, run_python

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _library():
    require_onednn()
    nl.onednn.set_library(dnnl.library_path())


def random(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(2, 20, 3, 5), (1, 16, 1, 1), (33, 3, 1, 7)])
@pytest.mark.parametrize(
    "tag", ["abcd", "acdb", "cdba", "aBcd16b", "ABcd4b16a4b", "Acdb8a", "aBCd3c7b"]
)
def test_descriptors(tag, shape):
    layout = nl.Layout(tag, shape)
    theirs = dnnl._descriptor(shape, tag, np.dtype("float32"))
    ours = nl.onednn.to_memory_desc(layout, "float32")
    assert dnnl.library().dnnl_memory_desc_equal(ours, theirs) and ours.nbytes == 4 * layout.span
    for descriptor in ours, ours.address, theirs:
        back, dtype = nl.onednn.from_memory_desc(descriptor)
        assert back.same_mapping(layout) and (back.span, dtype) == (layout.span, "float32")
        assert back == layout or 1 in shape


def test_strides_with_gaps():
    layout = nl.Layout("ncnn", (2, 3, 3), "bfloat16")
    back, dtype = nl.onednn.from_memory_desc(nl.onednn.to_memory_desc(layout, "bfloat16"))
    assert (back.strides, dtype.name) == ((16, 3, 1), "bfloat16")


def test_what_onednn_cannot_describe():
    blocked = nl.Layout("aB16b", (2, 40))
    odd = nl.Layout("C", ()), nl.Layout("C", (4,))[::-1], nl.Layout("B4ba", (3, 8))
    for layout in *odd, blocked[:, 3:], blocked[:, :35], blocked[::-1]:
        with pytest.raises(nl.LayoutError, match="oneDNN"):
            nl.onednn.to_memory_desc(layout, "float32")
    with pytest.raises(TypeError, match="copied"):
        copy.copy(nl.onednn.to_memory_desc(blocked, "float32"))
    with pytest.raises(TypeError, match="complex64"):
        nl.onednn.to_memory_desc(blocked, "complex64")


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ((20, 12, 3, 3), {"padding": 1}),
        ((7, 12, 1, 1), {"stride": 2}),
        ((32, 12, 3, 2), {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)}),
        ((8, 3, 3, 3), {"groups": 4}),
        ((12, 1, 3, 3), {"groups": 12, "padding": 1}),
    ],
)
def test_convolutions(weights, options):
    x, w, bias = random(2, 12, 9, 11), random(*weights), random(weights[0])
    expected = torch.conv2d(*map(torch.from_numpy, (x, w, bias)), **options).numpy()
    conv = nl.onednn.Conv2d(w, bias, input_shape=x.shape, **options)
    w[...] = bias[...] = np.nan  # it has its own
    packed = nl.asarray(x).to(conv.src_layout)
    assert nl.explain(conv, packed).engines == ("onednn",)
    assert conv(packed).layout == conv.dst_layout
    outs = nl.empty(expected.shape, dtype="f4", layout=conv.dst_layout), np.empty(expected.shape)
    results = [conv(packed), conv(x), conv(dirty(x, "aBcd8b")), *(conv(x, out=o) for o in outs)]
    for result in results:
        np.testing.assert_allclose(result, expected, atol=1e-4)
    assert results[-2] is outs[0] and results[-1] is outs[1]


def test_linear_from_many_threads_and_in_place():
    w, inputs = random(40, 40), [random(5, 40) for _ in range(16)]
    linear = nl.onednn.Linear(w, input_shape=(5, 40))
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(linear, inputs)):
            np.testing.assert_allclose(result, x @ w.T, atol=1e-4)
    x = inputs[0].copy()
    np.testing.assert_allclose(linear(x, out=x), inputs[0] @ w.T, atol=1e-4)


def test_dirty_padding_poisons_nothing():
    """With AVX2 alone, oneDNN prefers blocks of 8 channels."""
    printed = run_python(
        """
        from tests.support.arrays import assert_holds, dirty
        a, w = np.ones((1, 12, 4, 4), "f4"), np.ones((12, 12, 1, 1), "f4")
        conv = nl.onednn.Conv2d(w, input_shape=a.shape)
        assert conv.src_layout.span > a.size, conv.src_layout
        x, out = (dirty(a, layout.format) for layout in (conv.src_layout, conv.dst_layout))
        before = x.storage.tobytes()
        assert_holds(conv(x, out=out), a * 12)
        assert x.storage.tobytes() == before
        print("copy" in nl.explain(conv, x), "copy" in nl.explain(conv, x.copy()))
        """,
        ONEDNN_MAX_CPU_ISA="AVX",
    )
    assert printed == "True False"


def test_results_outlive_the_layer_and_nothing_leaks():
    printed = run_python(
        """
        from tests.support.lifetimes import assert_no_growth
        w, x = np.ones((4, 7), np.float32), nl.ones((1, 7), dtype="float32")
        result = nl.onednn.Linear(w, input_shape=x.shape)(x)
        assert_no_growth(lambda: nl.onednn.Linear(w * 0, input_shape=x.shape)(x), x, count=2000)
        linear = nl.onednn.Linear(w, input_shape=x.shape)
        assert_no_growth(lambda: linear(x), x, x._owner)
        print(result)
        """,
        OMP_NUM_THREADS=1,
    )
    assert printed == "[[7. 7. 7. 7.]]"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"input_shape": (1, 5, 8, 8)}, ValueError, "5 input channels"),
        ({"input_shape": (1, 3, 2, 2)}, ValueError, "larger than"),
        ({"input_shape": (0, 3, 8, 8)}, ValueError, "from 1"),
        ({"input_shape": (8, 8, 3)}, ValueError, "N, C, H, W"),
        ({"stride": 0}, ValueError, "stride"),
        ({"padding": (1, 1, 1)}, ValueError, "padding"),
        ({"groups": 0}, ValueError, "groups"),
        ({"bias": np.ones(3)}, ValueError, r"bias.*\(4,\)"),
        ({"weights": np.ones((4, 3, 3, 3))}, TypeError, "float64"),
    ],
)
def test_bad_layers(options, error, words):
    with pytest.raises(error, match=words):
        nl.onednn.Conv2d(**{"weights": random(4, 3, 3, 3), "input_shape": (1, 3, 8, 8)} | options)


def test_bad_calls():
    linear = nl.onednn.Linear(random(4, 3), input_shape=(2, 3))
    with pytest.raises(ValueError, match=r"\(1, 3\).*\(2, 3\)"):
        linear(random(1, 3))
    with pytest.raises(TypeError, match="float64"):
        linear(np.ones((2, 3)))
    with pytest.raises(ValueError, match="read-only"):
        linear(random(2, 3), out=np.broadcast_to(random(2, 4), (2, 4)))
    with pytest.raises(TypeError, match="weights"):
        pickle.dumps(linear)


def test_without_the_library_the_error_says_how_to_get_it(tmp_path):
    printed = run_python(
        """
        try:
            nl.onednn.version()
        except ImportError as error:
            print(error)
        """,
        NDLAYOUT_ONEDNN_LIBRARY=tmp_path / "libdnnl.so.3",
    )
    assert "pip install 'ndlayout[onednn]'" in printed and str(tmp_path) in printed


@pytest.mark.network
@pytest.mark.slow
def test_the_resnet18_example():
    done = subprocess.run([sys.executable, ROOT / "examples" / "resnet18.py"], capture_output=True)
    assert done.returncode == 0 and b"logits agree" in done.stdout, done.stderr.decode()
