"""`pack` against the same model with its weights encoded and decoded."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ndlayout as nl
from tests.support.layers import assert_near, decoded, normal

SCHEME = "gguf:Q4_0"


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def packed_names(model):
    return [name for name, module in model.named_modules() if hasattr(module, "encoded")]


def rounded(model, names):
    model = copy.deepcopy(model)
    for weight in {model.get_submodule(name).weight for name in names}:
        weight.data = decoded(nl.weights.encode(weight.detach(), SCHEME))
    return model


def test_layers_change_in_place_and_ties_hold():
    shared, calls = nn.Linear(32, 32), []
    model = nn.Sequential(Scaled(40, 32), shared, nn.Tanh(), shared, nn.Linear(32, 40, False))
    model[4].weight = model[0].weight
    dense, ids = rounded(model, "014"), torch.arange(40)
    with shared.register_forward_hook(lambda *_: calls.append(1)):
        assert nl.torch.pack(model, SCHEME) is model
        assert_near(model(ids), dense(ids))
    assert packed_names(model) == ["0", "1", "4"] and len(calls) == 2
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert isinstance(each[0], Scaled) and each[0].encoded is each[4].encoded
        assert torch.equal(each(ids), model(ids))
    assert type(nl.torch.pack(nn.Linear(32, 2), SCHEME)) is nl.torch.Linear


def test_what_stays_dense_is_named():
    model = nn.ModuleDict(
        {
            "fits": nn.Linear(32, 8),
            "skipped": nn.Sequential(nn.Linear(32, 8)),
            "odd": nn.Linear(33, 8),
            "subclass": Doubled(32, 8),
            "normed": nn.utils.spectral_norm(nn.Linear(32, 8)),
            "head": nn.Linear(32, 8),
            "bag": nn.EmbeddingBag(8, 32),
            "embedding": nn.Embedding(8, 32),
        }
    )
    model.head.weight = model.bag.weight
    reasons = "odd: .*33.*subclass: a Doubled.*normed: .*computed.*head: .*EmbeddingBag"
    with pytest.warns(UserWarning, match=reasons):
        nl.torch.pack(model, SCHEME, skip="skip*")
    assert packed_names(model) == ["fits"]


def test_an_adapter_that_is_being_trained_stays():
    model = nn.Sequential(nn.Linear(32, 32).requires_grad_(False), nn.Linear(32, 32))
    with pytest.warns(UserWarning, match="1: its weight asks for a gradient"):
        assert packed_names(nl.torch.pack(model, SCHEME)) == ["0"]


def test_a_module_that_reads_its_layers_weights():
    model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True).eval()
    dense, x = rounded(model, ["linear1", "linear2"]), normal(2, 5, 32)
    with pytest.warns(UserWarning, match="self_attn.out_proj"):
        nl.torch.pack(model, SCHEME)
    with torch.no_grad():  # where it has a fused path
        assert_near(model(x), dense(x))
    dense = rounded(dense, ["self_attn.out_proj"])
    old = model.self_attn.out_proj
    weight = nl.weights.encode(old.weight.detach(), SCHEME)
    model.self_attn.out_proj = nl.torch.Linear(weight, old.bias)
    assert_near(model(x), dense(x))


def test_a_refusal_changes_nothing():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[2, 3] = torch.nan
    for words, scheme, options in [
        (r"pack: 1: .*\[2, 3\]", SCHEME, {}),
        ("no layer can be packed.*256", "gguf:Q4_K", {}),
        ("'haed', which matches none", SCHEME, {"skip": ["haed"]}),
        ("Q9", "gguf:Q9", {}),
    ]:
        with pytest.raises(ValueError, match=words):
            nl.torch.pack(model, scheme, **options)
    assert packed_names(model) == []
