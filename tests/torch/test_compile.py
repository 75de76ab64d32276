"""Layers under `torch.compile`, and every other call as a graph break."""

import subprocess
import sys

import pytest
import torch

import ndlayout as nl
from tests.support.layers import EXPERTS, IDS, assert_near, decoded, encoded, normal, stack_of, tied

pytestmark = pytest.mark.filterwarnings("default::DeprecationWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def counted():
    from torch._dynamo.testing import CompileCounterWithBackend

    return CompileCounterWithBackend("aot_eager")


def assert_same_with_gradients(compiled, eager, x, *others):
    results = []
    for function in compiled, eager:
        y = function(x := x.detach().requires_grad_(), *others)
        results.append((y, *torch.autograd.grad(y, x, normal(*y.shape).to(y))))
    torch.testing.assert_close(*results)


def test_layers_share_one_graph_for_any_number_of_tokens():
    def block(x, layer):
        return layer(x).tanh() * torch.finfo(layer.weight.dtype).bits

    compiled = torch.compile(block, backend=(backend := counted()), fullgraph=True, dynamic=True)
    for tokens, scheme in (3, "gguf:Q8_0"), (5, "gguf:Q4_K"), (40, "gptq"):
        with torch.inference_mode():
            weight = encoded(scheme=scheme, seed=tokens)
        layer = nl.torch.Linear(weight, normal(64))
        assert_same_with_gradients(compiled, block, normal(tokens, 256), layer)
    assert backend.frame_count == 1


def test_embeddings_values_and_new_states():
    model = tied()

    def run(ids):
        return model(ids) + model[1].weight[:, 0].to(next(model.parameters()).dtype)

    compiled = torch.compile(run, backend=(backend := counted()), fullgraph=True)
    for seed in 1, 2:
        model.load_state_dict(tied(seed).state_dict())
        dense = decoded(encoded(seed=seed))
        assert_near(compiled(IDS), dense[IDS] @ dense.T + dense[:, 0])
    assert backend.frame_count == 1


def test_experts_and_autocast():
    stack = stack_of([encoded((3, 8, 64))], [encoded((8, 64), seed=n) for n in range(3)])
    compiled = torch.compile(stack, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_with_gradients(compiled, stack, normal(3, 1, 64), EXPERTS)
        assert compiled(normal(3, 1, 64).requires_grad_(), EXPERTS).dtype == torch.bfloat16


def test_a_strict_export_is_refused():
    with pytest.raises(Exception, match="traced or exported"):
        torch.export.export(tied(), (IDS,), strict=True)


@pytest.mark.parametrize("before", ["", "import torch._dynamo"])
@pytest.mark.slow
def test_other_calls_are_graph_breaks(before):
    command = [sys.executable, "-c", BREAKS.replace("BEFORE", before)]
    assert subprocess.check_output(command, text=True, timeout=240).strip() == "16"


BREAKS = """
BEFORE
import sys
import numpy as np, ndlayout as nl
assert ("torch" in sys.modules) == bool("BEFORE")
import torch

values = np.random.default_rng(0).standard_normal((8, 64), "f4")
a, w, T = nl.asarray(values), nl.weights.encode(values, "gguf:Q8_0"), torch.from_dlpack
picture = np.arange(8 * 64 * 3).astype("u1").reshape(8, 64, 3)
fused = nl.fuse(lambda x, y: x * y + torch.pi)

def between(call):
    return lambda x: T(call(x.sin().cos())).sin() * x

checked = 0
for call in [
    lambda x: w.decode(),
    lambda x: nl.softmax(x),
    lambda x: nl.asarray(x) + a,
    lambda x: a.to("F", "float16").sum(0),
    lambda x: w.linear(x)[:, :1],
    lambda x: fused(x, a),
    lambda x: nl.image.to_tensor(picture, size=(8, 64)),
    lambda x: nl.weights.encode(x, "gguf:Q4_0")[2],
]:
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(between(call), backend=lambda graph, _: graphs.append(graph) or graph)
    for x in torch.randn(2, 8, 64):
        assert torch.equal(compiled(x), between(call)(x))
        checked += 1
    assert len(graphs) == 2, graphs
assert "ndlayout.torch" not in sys.modules
print(checked)
"""
