"""`nl.torch.Linear` against PyTorch's own on the decoded weight: on a real GPU, or else the CPU."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import ndlayout as nl
from tests.support.gpu import REAL
from tests.support.layers import EXPERTS, assert_near, decoded, encoded, normal, stack_of

DEVICE = "cuda" if REAL else "cpu"
SHAPE = 64, 256

pytestmark = pytest.mark.filterwarnings("default::DeprecationWarning")


def layers(scheme="gguf:Q4_K", seed=0):
    values = np.random.default_rng(seed).standard_normal(SHAPE).astype("f2")
    weight, dense = nl.weights.encode(values, scheme), torch.nn.Linear(*SHAPE[::-1])
    dense.weight.data = torch.from_dlpack(weight.decode())
    return nl.torch.Linear(weight, dense.bias.detach().clone()).to(DEVICE), dense.to(DEVICE)


def inputs(dtype=torch.float32, length=2):
    x = normal(2, length, SHAPE[1])
    return x.to(DEVICE, dtype).requires_grad_()


@pytest.mark.parametrize("scheme", ["gguf:Q4_K", "gptq", "bnb:nf4", "fp8", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [2, 40] if REAL else [2])  # a GPU decodes it for many tokens
def test_forward_and_backward_keep_no_dense_weight(scheme, dtype, length):
    results, saved = [], []
    for layer in layers(scheme):
        x = inputs(dtype, length)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = layer.to(dtype)(x)
        assert bool(saved) != isinstance(layer, nl.torch.Linear)
        y.mul_(1).backward(normal(*y.shape).to(y))
        results.append((y, x.grad, layer.bias.grad))
        with torch.no_grad():
            assert torch.equal(layer(x), y)
    for ours, dense in zip(*results):
        assert_near(ours, dense)


def test_autocast_and_compile():
    (ours, dense), x = layers(), inputs()
    with torch.autocast(DEVICE, torch.bfloat16):
        y = ours(x)
        assert_near(y, dense(x))
    y.sum().backward()
    assert x.grad.dtype == ours.bias.grad.dtype == torch.float32
    compiled = torch.compile(
        torch.nn.Sequential(ours, torch.nn.ReLU()), backend="eager", fullgraph=True
    )
    assert_near(compiled(x), dense(x).relu())


@pytest.mark.parametrize("scheme", ["gguf:Q4_K", "gptq:group=32"])
def test_state_copies_and_moves(scheme):
    (ours, dense), (other, _), x = layers(scheme), layers(scheme, seed=1), inputs()
    assert set(ours.state_dict()) == {"bias", "packed_as", *ours.encoded.tensors}
    before, shared = other.encoded.decode().tolist(), other.encoded
    other.load_state_dict(ours.state_dict())
    assert (shared.decode().tolist() == before) == (DEVICE == "cpu")
    moved = copy.deepcopy(ours).double().cpu().float().to(DEVICE)
    for layer in other, moved, pickle.loads(pickle.dumps(ours)):
        assert layer.encoded.device.startswith(DEVICE)
        assert_near(layer(x), dense(x))
    for tensor in moved.state_dict().values():
        tensor.share_memory_()
    assert_near(moved(x), dense(x))
    renamed = {f"old.{name}": tensor for name, tensor in ours.state_dict().items()}
    with moved.register_load_state_dict_pre_hook(
        lambda _, state, *others: state.update({key[4:]: state.pop(key) for key in list(state)})
    ):
        moved.load_state_dict(renamed)
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict({"bias": ours.bias})
    with pytest.raises(RuntimeError, match="shape"):
        other.load_state_dict(
            {name: t[:1] if t.ndim > 1 else t for name, t in ours.state_dict().items()}
        )


def test_a_mapped_file_and_the_first_format(tmp_path):
    ours, dense = layers()
    nl.save(tmp_path / "w.gguf", {"w": ours.encoded.to_device("cpu"), "b": dense.bias.cpu()})
    file = nl.load(tmp_path / "w.gguf", mmap=True)
    mapped = nl.torch.Linear(file["w"], file["b"])
    mapped.state_dict()["data"].zero_(), mapped.bias.data.add_(0)
    assert_near(mapped.to(DEVICE)(inputs()), dense(inputs()))
    stored = pickle.loads((Path(__file__).parents[1] / "data/linear-v1.pickle").read_bytes())
    assert stored(torch.ones(32)).tolist() == [127 * 32 + 1, -127 * 32 + 2]


@pytest.mark.parametrize("scheme", ["gguf:Q4_K", "gptq"])
def test_an_embedding_stays_tied_to_its_head(scheme):
    head, dense = layers(scheme)
    embedding = nl.torch.Embedding(head.encoded)
    head.weight = embedding.weight
    model = torch.nn.Sequential(embedding, head).cpu().to(DEVICE)
    assert embedding.encoded is head.encoded
    ids = torch.tensor([[3, 63], [0, 3]], device=DEVICE)
    assert torch.equal(embedding(ids), dense.weight[ids])
    assert_near(model(ids), dense(dense.weight[ids]))


def test_refusals():
    ours, dense = layers()
    stack = nl.weights.encode(np.ones((2, 2, 32), "f4"), "gguf:Q8_0")
    for error, words, call in [
        (TypeError, "pass an Encoded", lambda: nl.torch.Linear(dense.weight)),
        (ValueError, r"\(2, 2, 32\)", lambda: nl.torch.Linear(stack)),
        (ValueError, r"bias.*\(64,\)", lambda: nl.torch.Linear(ours.encoded, torch.ones(3))),
        (ValueError, "256 columns", lambda: ours(inputs()[..., 1:])),
        (TypeError, "int64", lambda: ours(inputs().long())),
        (ValueError, "meta", lambda: ours(inputs().to("meta"))),
        (ValueError, "meta", lambda: ours.to("meta")),
        (TypeError, "bias=False", lambda: nl.torch.Linear(ours.encoded, False)),
        (TypeError, "from_dlpack", lambda: ours(nl.asarray(inputs()))),
        (
            RuntimeError,
            "Q4_0.*Q4_K",
            lambda: ours.load_state_dict(layers("gguf:Q4_0")[0].state_dict()),
        ),
        (
            AttributeError,
            "load_state_dict",
            lambda: torch.func.functional_call(ours, ours.state_dict(), inputs()),
        ),
        (TypeError, "exported", lambda: torch.export.export(ours, (inputs(),))),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.skipif(not REAL, reason="it needs a real GPU")
@pytest.mark.parametrize("repeats", [1, 50])
def test_experts(repeats):
    whole, apart = encoded((3, 32, 64)), [encoded((16, 64), "gptq", seed) for seed in range(3)]
    dense = torch.cat([decoded(whole), torch.stack([*map(decoded, apart)])], 1).cuda()
    x, chosen = (
        normal(3 * repeats, 1, 64).cuda().requires_grad_(),
        EXPERTS.repeat(repeats, 1).cuda(),
    )
    y = stack_of([whole], apart).cuda()(x, chosen)
    assert_near(y, torch.einsum("ti,tkoi->tko", x[:, 0], dense[chosen]))
    y.backward(gradient := normal(*y.shape).cuda())
    assert_near(x.grad[:, 0], torch.einsum("tko,tkoi->ti", gradient, dense[chosen]))


@pytest.mark.skipif(not REAL, reason="it needs a real GPU")
def test_a_graph_follows_the_experts_that_are_chosen():
    weight, x, chosen = encoded((3, 32, 64)), normal(3, 1, 64).cuda(), EXPERTS.cuda()
    stack, graph = stack_of([weight]).cuda(), torch.cuda.CUDAGraph()
    stack(x, chosen)
    with torch.cuda.graph(graph):
        y = stack(x, chosen)
    chosen.copy_(2 - chosen)
    graph.replay()
    assert_near(y, torch.einsum("ti,tkoi->tko", x[:, 0], decoded(weight).cuda()[chosen]))


@pytest.mark.skipif(not REAL, reason="it needs a real GPU")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")  # PyTorch starts with such a one
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_takes_a_whole_model(mode):
    head, dense = layers()
    model = torch.nn.Sequential(nl.torch.Embedding(head.encoded), torch.nn.ReLU(), head).cuda()
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for first in range(4):
        ids = torch.tensor([[first, 63]], device=DEVICE)
        with torch.no_grad():
            assert_near(compiled(ids), dense(dense.weight[ids].relu()))


@pytest.mark.skipif(not REAL, reason="it needs a real GPU")
@pytest.mark.parametrize("tokens", [4, 64])
def test_a_graph_of_layers_reuses_the_memory_of_their_dense_weights(tokens):
    weight = nl.weights.encode(np.eye(2048, dtype="f4") * 127, "gguf:Q8_0")
    model = torch.nn.Sequential(*[nl.torch.Linear(weight) for _ in range(8)]).cuda()
    x, graph = torch.zeros(tokens, 2048, device="cuda"), torch.cuda.CUDAGraph()
    model(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph):
        y = model(x)
    assert torch.cuda.max_memory_allocated() - before < 4 * 4 * weight.size
    x.normal_()
    graph.replay()
    with nl.cuda.stream(side := torch.cuda.Stream()):
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
        assert torch.equal(model(x), y)
    torch.testing.assert_close(y, x * 127.0**8)
    negated = nl.torch.Linear(nl.weights.encode(-weight.decode(), weight.scheme))
    model[3].load_state_dict(negated.state_dict())
    graph.replay()
    torch.testing.assert_close(y, -x * 127.0**8)


def test_autograd_notices_a_write_to_a_tensor_that_it_has_saved():
    for _ in range(4):
        x, factor = inputs(), inputs().detach()
        y = (x * factor).sum()
        nl.multiply(factor, 5, out=factor)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.backward()
        with torch.inference_mode():
            assert not nl.multiply(factor, 0, out=factor * 1).any()
