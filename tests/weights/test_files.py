"""GGUF files against the `gguf` package, and checkpoints whose weights are sibling tensors."""

import json
import pickle
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import ndlayout as nl
from ndlayout.weights import Encoded, encode
from tests.support import oracle
from tests.support.command import run
from tests.support.weights import rms, weight

pytestmark = pytest.mark.usefixtures("in_own_folder")

KINDS, DATA = gguf.GGMLQuantizationType, Path(__file__).parents[1] / "data"
X, NORM = weight((32, 256), outlier=0.2), np.linspace(1, 2, 256, dtype="f4")
UP, INDEX = "model.layers.0.mlp.up_proj", "model.safetensors.index.json"


def write_gguf(path="m.gguf", **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if not options:
        writer.add_custom_alignment(64)
    writer.add_token_list(["a", "é", b"\xff", "\x1b[0m"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_bool("flag", True)
    writer.add_float64("wide", 0.1)
    writer.add_int8("small", -3)
    writer.add_tensor("blk.0.attn_norm.weight", NORM)
    writer.add_tensor("blk.0.ffn_up.weight", X.astype("f2"))
    writer.add_tensor("blk.0.ragged.weight", X[:, :100].copy())
    writer.add_tensor(
        "experts", gguf.quantize(X.reshape(2, 16, 256), KINDS.Q5_1), raw_dtype=KINDS.Q5_1
    )
    writer.add_tensor("ternary", gguf.quantize(X, KINDS.TQ2_0), raw_dtype=KINDS.TQ2_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("mmap", [False, True])
def test_a_gguf_file_comes_back_byte_for_byte(mmap):
    write_gguf()
    loaded, theirs = nl.load("m.gguf", mmap=mmap), gguf.GGUFReader("m.gguf").tensors[3]
    oracle.assert_same_bits(loaded["blk.0.ffn_up.weight"], X.astype("f2"))
    experts, values = loaded["experts"], gguf.dequantize(theirs.data, KINDS.Q5_1)
    assert (experts.scheme, experts.tensors["data"].flags.writeable) == ("gguf:Q5_1", not mmap)
    oracle.assert_same_bits(experts[1], values[1])
    assert (loaded["ternary"].scheme, loaded["ternary"].shape) == ("gguf:TQ2_0", X.shape)
    assert loaded.metadata["small"] == -3 and loaded.metadata["tokenizer.ggml.tokens"][1] == "é"
    nl.save("saved.gguf", loaded)
    run("convert m.gguf converted.gguf")
    assert len({Path(f"{n}.gguf").read_bytes() for n in ("m", "saved", "converted")}) == 1
    assert nl.load("m.gguf", dtype="uint8")[:4].tolist() == list(b"GGUF")


def test_split_files():
    write_gguf()
    write_gguf("s.gguf", split_max_tensors=2)
    assert len(nl.load("s-00002-of-00003.gguf")) == 5
    run("convert s-00001-of-00003.gguf whole.gguf")
    run("compare whole.gguf m.gguf")
    assert "'s.gguf'" in run("convert m.gguf s-00001-of-00003.gguf", 2).stderr
    Path("s-00003-of-00003.gguf").unlink()
    assert "s-00003-of-00003.gguf" in run("inspect s-00001-of-00003.gguf", 2).stderr


def test_metadata_of_pythons_types():
    given = {"n": 3, "m": -3, "big": 2**40, "f": 0.5, "t": True, "s": "x", "l": [1, 2], "w": ["a"]}
    nl.save("a.gguf", {"x": X.T}, metadata=given)
    reader = gguf.GGUFReader("a.gguf")
    assert {key: reader.fields[key].contents() for key in given} == given
    assert [reader.fields[key].types[-1].name for key in "nmfl"] == [
        "UINT32",
        "INT32",
        "FLOAT32",
        "INT32",
    ]
    assert np.array_equal(reader.tensors[0].data, X.T)
    nl.save("a.safetensors", {"x": X}, metadata=given)
    with safetensors.safe_open("a.safetensors", "numpy") as file:
        assert (file.metadata()["s"], file.metadata()["l"]) == ("x", "[1, 2]")
    for path, tensors, metadata, message in [
        ("a.gguf", {}, {"k": {}}, "metadata 'k'"),
        ("a.gguf", {"x": X.astype("u1")}, None, "tensor 'x': GGUF has no uint8"),
        ("a.gguf", {"x": encode(X, "awq")}, None, "cannot hold awq"),
        ("a.npz", {"x": encode(X, "awq")}, None, "decode it first"),
        ("a.npz", {"x": X}, given, "cannot hold metadata"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nl.save(path, tensors, metadata=metadata)


def test_encoding_and_decoding_a_gguf_file():
    write_gguf()
    report = " ".join(run("convert m.gguf q.gguf --encode gguf:q4_k --lossy").stdout.split())
    assert "not a matrix" in report and "has 100" in report and "3 converted" in report
    reader = gguf.GGUFReader("q.gguf")
    assert [t.tensor_type.name for t in reader.tensors] == ["F32", "Q4_K", "F32", "Q4_K", "Q4_K"]
    assert reader.fields["general.file_type"].contents() == 14 and "nested" in reader.fields
    run("convert q.gguf f.gguf --decode --dtype f16")
    decoded = nl.load("f.gguf")
    for name, own in zip(decoded, reader.tensors[:4]):
        assert np.array_equal(
            decoded[name], gguf.dequantize(own.data, own.tensor_type).astype(decoded[name].dtype)
        )
    assert decoded["blk.0.attn_norm.weight"].dtype == "f4"
    run("compare q.gguf m.gguf --atol 0.02")
    run("compare q.gguf m.gguf", 1)
    records = json.loads(run("inspect q.gguf --json").stdout)["tensors"]
    assert (records[1]["dtype"], records[1]["bytes"]) == ("gguf:Q4_K", 32 * 144)
    assert records[1]["max"] == pytest.approx(0.2, 0.05)
    assert "copied: encoded" in run("convert q.gguf c.gguf --dtype bf16").stdout


def test_a_truncated_or_lying_header_is_refused_in_one_line():
    write_gguf()
    whole = Path("m.gguf").read_bytes()
    lies = [whole[:end] for end in (*range(0, 620, 13), len(whole) - 99)]
    for place in 8, 16, 24, whole.index(b"tokens") + 14, whole.index(b"experts") + 11:
        lies += [
            whole[:place] + struct.pack("<Q", n) + whole[place + 8 :] for n in (2**28, 2**64 - 32)
        ]
    nl.load("m.gguf")
    for lie in lies:
        Path("lie.gguf").write_bytes(lie)
        tracemalloc.start()
        with pytest.raises(ValueError, match=r"lie\.gguf") as caught:
            nl.load("lie.gguf")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20 and "\n" not in str(caught.value)
        tracemalloc.stop()


def write_model(folder="in"):
    Path(folder).mkdir()
    Path(folder, "config.json").write_text('{"model_type": "llama"}')
    names = "model.embed_tokens", UP, "model.layers.0.mlp.down_proj"
    tensors = {f"{name}.weight": X for name in names} | {"model.norm.weight": NORM}
    safetensors.numpy.save_file(tensors, f"{folder}/model.safetensors")


def as_another_tool_would_write(path):
    """Without our metadata."""
    data = Path(path).read_bytes()
    Path(path).write_bytes(data.replace(b'"ndlayout":', b'"whatever":', 1))


@pytest.mark.parametrize(
    ("scheme", "part", "method"),
    [
        ("gptq:bits=4,group=64,sym=1", "g_idx", "gptq"),
        ("gptq:bits=8,group=-1,version=2", "qzeros", "gptq"),
        ("awq:group=128", "qweight", "awq"),
        ("compressed-tensors:bits=4,group=32", "weight_packed", "compressed-tensors"),
        ("bnb:nf4", "weight.absmax", "bitsandbytes"),
        ("mxfp4", "weight_scale", "compressed-tensors"),
        ("nvfp4", "weight_global_scale", "compressed-tensors"),
        ("fp8:block=channel", "weight_scale", "compressed-tensors"),
        ("fp8:block=128x128", "weight", "compressed-tensors"),
    ],
)
def test_a_checkpoint_is_encoded_recognised_and_decoded(scheme, part, method):
    write_model()
    Path("out").mkdir()
    report = run(f"convert in/model.safetensors out/model.safetensors --encode {scheme}").stdout
    config = json.loads(Path("out/config.json").read_text())
    assert config["model_type"] == "llama" and "2 converted" in report
    assert config["quantization_config"]["quant_method"] == method
    expected = encode(X, scheme).decode()
    oracle.assert_same_bits(nl.load("out/model.safetensors")[f"{UP}.weight"].decode(), expected)

    as_another_tool_would_write("out/model.safetensors")
    assert isinstance(nl.load("out/model.safetensors")[f"{UP}.{part}"], nl.Array)
    assert "2 quantised weights" in run("inspect out/model.safetensors").stdout
    run(f"convert out/model.safetensors out/{INDEX} --shard-size 3000")
    loaded = nl.load(f"out/{INDEX}", weights=True)
    assert len(loaded) == 4 and loaded[f"{UP}.weight"].scheme == scheme.removesuffix(",sym=1")
    run(f"compare out/{INDEX} in/model.safetensors --atol 0.05")
    run(f"convert out/{INDEX} {INDEX} --decode")
    oracle.assert_same_bits(nl.load(INDEX)[f"{UP}.weight"], expected)
    assert json.loads(Path("config.json").read_text()) == {"model_type": "llama"}


def test_the_inputs_config_is_kept_for_it_and_shards_list_the_parts():
    write_model()
    report = run(f"convert in/model.safetensors in/q.{INDEX} --encode awq --shard-size 99").stdout
    assert (
        "q.model.index.config.json" in report and "quant" not in Path("in/config.json").read_text()
    )
    assert f"{UP}.qzeros" in json.loads(Path(f"in/q.{INDEX}").read_text())["weight_map"]
    run(f"convert in/q.{INDEX} g.safetensors --encode gptq:version=2")
    run(f"compare g.safetensors in/q.{INDEX} --atol 0 --rtol 0")


def test_the_names_that_other_tools_use():
    mx, nv, fp8 = (encode(X, scheme).tensors for scheme in ("mxfp4", "nvfp4", "fp8:block=128x128"))
    tensors = {
        "mlp.up_blocks": mx["weight_packed"].reshape(2, 16, 8, 16),
        "mlp.up_scales": mx["weight_scale"].reshape(2, 16, 8),
        **{f"a.{key}": part for key, part in nv.items()},
        "b.weight": fp8["weight"],
        "b.weight_scale_inv": fp8["weight_scale"],
    }
    nl.save("m.safetensors", tensors)
    loaded = nl.load("m.safetensors", weights=True)
    assert loaded["mlp.up"].shape == (2, 16, 256) and len(loaded) == 3
    assert all(rms(w.decode().reshape(X.shape) - X) < 0.003 for w in loaded.values())
    run("compare m.safetensors m.safetensors --only b.weight_scale_inv")


def test_bad_siblings_and_weights_are_named():
    parts = {f"{UP}.{key}": own for key, own in encode(X, "awq").tensors.items()}
    for change, message in [
        ({f"{UP}.qzeros": None}, "the sibling 'qzeros', which is missing"),
        ({f"{UP}.qzeros": np.zeros((3, 4), "i4")}, "'qzeros' of shape (2, 4)"),
    ]:
        nl.save("m.safetensors", {k: v for k, v in (parts | change).items() if v is not None})
        error = run("convert m.safetensors f.safetensors --decode", 2).stderr
        assert f"'{UP}.weight'" in error and message in error
    nl.save("m.safetensors", {f"{UP}.weight": np.where(X > 0.1, np.nan, X)})
    error = run("convert m.safetensors f.safetensors --encode nvfp4", 2).stderr
    assert f"'{UP}.weight'" in error and "nan at [2, 40]" in error
    assert "no quantised weights" in run("convert m.safetensors f.safetensors --decode", 2).stderr
    assert not Path("f.safetensors").exists()


def test_converting_takes_little_memory():
    nl.save("m.gguf", {"w": np.broadcast_to(X[3].astype("f2"), (60_000, 256))})
    for line in "m.gguf q.gguf --encode gguf:Q8_0", "q.gguf f.safetensors --decode":
        run(f"convert {line}")
        tracemalloc.start()
        run(f"convert {line}")
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
        tracemalloc.stop()
    assert np.array_equal(nl.load("f.safetensors", mmap=True)["w"][-1], encode(X, "gguf:Q8_0")[3])


def test_a_large_weight_is_described_without_a_copy_of_it(monkeypatch):
    monkeypatch.setattr("ndlayout._files.encoding.MOST_READ", 1000)
    nl.save("m.safetensors", {"w": np.broadcast_to(X[3].astype("f2"), (160_000, 256))})
    run(line := "convert m.safetensors q.safetensors --encode gptq:bits=8,sym=1")
    tracemalloc.start()
    run(line)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    stored = nl.load("q.safetensors", mmap=True)["w"]
    assert peak < stored.nbytes // 2
    assert np.array_equal(stored[-1], encode(X.astype("f2"), "gptq:bits=8,sym=1")[3])


def test_what_was_stored_still_opens():
    stored = nl.load(DATA / "arrays-v3.safetensors")
    assert stored["codes"].dtype == "int2" and stored["codes"].tolist() == [-2, -1, 0, 1, 1]
    for w in stored["up.weight"], pickle.loads((DATA / "weights-v1.pickle").read_bytes()):
        assert isinstance(w, Encoded) and (w.scheme, w.shape) == ("awq:group=16", (8, 16))
        assert np.array_equal(w.decode(), np.tile(np.arange(16) - 5, (8, 1)))
