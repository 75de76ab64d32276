"""`convert` with an importance matrix, a mixture, `like` or `size`, on small random models."""

import re
import struct
from pathlib import Path
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest

import ndlayout as nl
from ndlayout._files import imatrix
from ndlayout.weights import convert, encode
from tests.support.checkpoints import DOWN, GATE, MLP, UP, settings, write
from tests.support.command import run

pytestmark = pytest.mark.usefixtures("in_own_folder")

UP_0, DOWN_0, EXPERTS = (f"blk.0.ffn_{part}.weight" for part in ("up", "down", "gate_exps"))
SHAPES = {
    UP_0: (64, 256),
    DOWN_0: (64, 96),
    EXPERTS: (2, 32, 256),
    "blk.1.ffn_up.weight": (64, 256),
}


def model(shapes=SHAPES):
    """It writes in.gguf and imatrix.gguf, and returns what they hold."""
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(shape).astype("f2") for name, shape in shapes.items()}
    means = {n: rng.lognormal(0, 2, (*s[:-2], s[-1])).astype("f4") for n, s in shapes.items()}
    tensors["token_embd.weight"] = rng.standard_normal((64, 256)).astype("f2")
    tensors["output_norm.weight"] = np.ones(256, "f4")
    nl.save("in.gguf", tensors, metadata={"general.architecture": "llama", "llama.block_count": 2})
    save_importance(means)
    return tensors, means


def save_importance(means):
    rows = {name: np.atleast_2d(values) for name, values in means.items()}
    imatrix.write("imatrix.gguf", {n: (4 * it, [4] * len(it)) for n, it in rows.items()}, 1, 4)


def types(path="out.gguf"):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def smallest(refusal):
    return int(re.search(r"smallest is ([\d,]+)", str(refusal.value))[1].replace(",", ""))


def file_type(path="out.gguf"):
    return gguf.LlamaFileType(gguf.GGUFReader(path).get_field("general.file_type").contents()).name


@pytest.mark.parametrize("form", ["imatrix.gguf", "imatrix.dat"])
def test_each_weight_and_expert_gets_its_entry(form):
    tensors, means = model()
    entries = (
        struct.pack(f"<I{len(name)}sII", len(name), name.encode(), 2, it.size) + (2 * it).tobytes()
        for name, it in means.items()
    )
    Path("imatrix.dat").write_bytes(struct.pack("<I", len(means)) + b"".join(entries))
    run(f"convert in.gguf out.gguf --encode gguf:Q4_0 --imatrix {form}")
    for name, importance in means.items():
        expected = encode(tensors[name], "gguf:Q4_0", importance=importance)
        assert np.array_equal(nl.load("out.gguf")[name].tensors["data"], expected.tensors["data"])


def test_a_folders_layers_and_experts_find_llama_cpps_names():
    tensors, means = model({UP_0: (64, 256), EXPERTS: (2, 32, 256)})
    experts = {f"{MLP}.experts.{n}.gate_proj.weight": n for n in range(2)}
    plain = {name: tensors[EXPERTS][n] for name, n in experts.items()}
    nl.save("in.safetensors", plain | {f"{UP}.weight": tensors[UP_0]})
    convert("in.safetensors", "out.safetensors", encode="mlx", imatrix="imatrix.gguf", only="*")
    found = nl.load("out.safetensors")
    wanted = {name: (plain[name], means[EXPERTS][n]) for name, n in experts.items()}
    for name, (x, importance) in (wanted | {f"{UP}.weight": (tensors[UP_0], means[UP_0])}).items():
        assert np.array_equal(
            found[name].decode(), encode(x, "mlx", importance=importance).decode()
        )


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (None, "no entry for it"),
        (np.ones(128), "128 values.*another model"),
        (np.zeros(256), "0 for every column"),
        (np.full(256, np.nan), "nan at"),
    ],
)
@pytest.mark.parametrize("how", ["--encode gguf:Q4_0", "--size 1MB"])
def test_a_wrong_entry_is_named(entry, words, how):
    _, means = model()
    save_importance({name: it for name, it in (means | {UP_0: entry}).items() if it is not None})
    output = run(f"convert in.gguf out.gguf {how} --imatrix imatrix.gguf", 2).output
    assert UP_0 in output and re.search(words, output) and not Path("out.gguf").exists()


def test_what_was_never_collected_is_reported():
    _, means = model()
    means[EXPERTS][1] = 0
    del means[UP_0]
    save_importance(means)
    output = run(
        "convert in.gguf out.gguf --encode gguf:Q4_0 --imatrix imatrix.gguf --lossy"
    ).output
    assert re.search(f"No importance.*{UP_0}", output) and re.search(f"experts.*{EXPERTS}", output)


def test_a_mixture_falls_back_and_like_copies_it():
    model()
    run("convert in.gguf out.gguf --encode gguf:Q3_K_L")
    expected = dict.fromkeys(SHAPES, "Q3_K") | {DOWN_0: "Q5_1", "token_embd.weight": "Q6_K"}
    assert types() == expected | {"output_norm.weight": "F32"} and file_type() == "MOSTLY_Q3_K_L"
    run("convert in.gguf again.gguf --like out.gguf")
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()
    model({UP_0: (32, 256)})
    assert UP_0 in run("convert in.gguf again.gguf --like out.gguf", 2).output


def test_a_size_is_met_closely_and_more_bytes_leave_less_error():
    model()
    with pytest.raises(ValueError, match="IQ1 to IQ3") as refusal:
        convert("in.gguf", "out.gguf", size=1000, imatrix="imatrix.gguf")
    least, errors = smallest(refusal), []
    for size in least, 40_000, 55_000:
        done = convert("in.gguf", "out.gguf", size=size, imatrix="imatrix.gguf")
        assert size - 3000 < Path("out.gguf").stat().st_size <= done.tradeoff[0][0] <= size
        errors.append(done.tradeoff[0][1])
    assert errors == sorted(set(errors), reverse=True)


@pytest.mark.parametrize("out", ["out.gguf", "out.safetensors"])
def test_metadata_and_alignment_count(out):
    tensors, _ = model()
    metadata = {"general.architecture": "llama", "general.alignment": np.uint32(4096)}
    nl.save("in.gguf", tensors, metadata=metadata | {"scores": np.linspace(0, 1, 9999, dtype="f4")})
    with pytest.raises(ValueError, match="smallest") as refusal:
        convert("in.gguf", out, size=1)
    convert("in.gguf", out, size=smallest(refusal))
    assert 0.9 * smallest(refusal) < Path(out).stat().st_size <= smallest(refusal)


def test_a_router_stays_and_another_models_matrix_is_refused():
    model({"blk.0.ffn_gate_inp.weight": (8, 256), "blk.0.shortconv.in_proj.weight": (8, 256)})
    run("convert in.gguf out.gguf --size 1MB --only blk.*")
    assert [types()[name] for name in sorted(types())[:2]] == ["F16", "Q8_0"]
    save_importance({UP_0: np.ones(256)})
    assert (
        UP_0 in run("convert in.gguf out.gguf --size 1MB --imatrix imatrix.gguf --lossy", 2).output
    )


def test_quantised_weights_keep_their_types_or_shrink():
    model()
    run("convert in.gguf q.gguf --encode gguf:Q4_K_M")
    run("convert q.gguf out.gguf --size 1MB --lossy")
    assert Path("out.gguf").read_bytes() == Path("q.gguf").read_bytes()
    assert "--lossy" in run("convert q.gguf out.gguf --size 33KB", 2).output
    run("convert q.gguf out.gguf --size 33KB --lossy")
    assert Path("out.gguf").stat().st_size <= 33_000 and types() != types("q.gguf")


def test_the_choice_is_printed_and_drawn():
    model()
    output = run("convert in.gguf out.gguf --size 40KB --plot error.svg").output
    assert f"token_embd.weight: gguf:{types()['token_embd.weight']}" in output
    assert ElementTree.parse("error.svg").find(".//{*}polyline") is not None


def test_an_outlier_among_the_heads_inputs_gets_it_short_blocks():
    _, means = model()
    for outlier, is_short in (1, False), (1e6, True):
        save_importance(means | {"output.weight": np.r_[outlier, np.ones(255)]})
        convert("in.gguf", "out.gguf", size=33_000, imatrix="imatrix.gguf")
        assert types()["token_embd.weight"].endswith(("_0", "_1", "_NL")) == is_short


@pytest.mark.parametrize("family", ["compressed-tensors", "mlx"])
def test_the_widths_of_a_folder(family):
    rng = np.random.default_rng(0)
    names = [
        f"{n.replace('.0.', f'.{block}.')}.weight" for n in (UP, GATE, DOWN) for block in (0, 1)
    ]
    write({name: rng.standard_normal((128, 256)).astype("f2") for name in names})
    convert("in", "out", encode=family, size=160_000)
    weights = nl.load("out/model.safetensors")
    assert 160_000 - 2 * 128 * 128 < Path("out/model.safetensors").stat().st_size <= 160_000
    assert len({weights[name].scheme for name in names}) > 1 and settings()
    if family == "compressed-tensors":  # vLLM joins these
        assert weights[f"{UP}.weight"].scheme == weights[f"{GATE}.weight"].scheme


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--encode gguf:IQ3_M", "IQ1 to IQ3"),
        ("--encode gguf:Q4_K_X", "The mixtures are"),
        ("--encode gguf:Q4_K_M --size 1MB", "chooses each weight's type"),
        ("--like in.gguf --size 1MB", "drop --encode and --size"),
        ("--size 30KB --only blk.0.ffn_up*", "are not encoded, such as"),
        ("--encode Q4_K_M", "gguf:Q4_K_M?"),
        ("--imatrix imatrix.gguf", "add --encode"),
        ("--encode gguf:Q4_0 --imatrix in.gguf", "no importance matrix"),
        ("--encode gguf:Q4_0 --plot error.svg", "--size"),
    ],
)
def test_refusals(options, words):
    model()
    assert words in run(f"convert in.gguf out.gguf {options}", 2).output
