"""Every command in the README, the manual and `--help` runs, on files made to suit it."""

import os
import re
import shlex

import click
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ndlayout as nl
from ndlayout._cli import main
from ndlayout._files import imatrix
from tests.support.checkpoints import DOWN, layers, write
from tests.support.peers import EMULATOR
from tests.support.process import PAGES

_CONTEXT = click.Context(main)
HELP = [
    main.help,
    *(main.get_command(_CONTEXT, name).help for name in main.list_commands(_CONTEXT)),
]
BLOCKS = [
    block for page in PAGES for block in re.findall(r"(?s)```sh\n(.*?)```", page.read_text("utf-8"))
]
COMMANDS = sorted(
    {
        shlex.join(shlex.split(line, comments=True))
        for text in BLOCKS + HELP
        for line in re.findall(r"(?m)^\s*ndlayout (.*)", text.replace("\\\n", ""))
    }
)


def bring_up(rng):
    os.mkdir("device")
    os.mkdir("golden")
    for name in "conv1", "conv2":
        codes = rng.integers(-99, 99, (1, 20, 5, 5), np.int8)
        nl.save(f"device/{name}.bin", nl.asarray(codes).to("rknn:NC1HWC2,c2=16"))
        np.save(f"golden/{name}.npy", codes / np.float32(25))
    nodes = [
        onnx.helper.make_node("QuantizeLinear", [name, "scale"], [f"{name}_quantized"])
        for name in ("conv1", "conv2")
    ]
    inputs = [onnx.ValueInfoProto(name=node.input[0]) for node in nodes]
    scale = onnx.numpy_helper.from_array(np.float32(0.04), "scale")
    graph = onnx.helper.make_graph(nodes, "model", inputs, [], [scale])
    onnx.save(onnx.helper.make_model(graph), "int8.onnx")


def checkpoints(rng):
    down = rng.standard_normal((8, 256), "f4") / 50
    model, name = {"general.architecture": "llama"}, "blk.0.ffn_up.weight"
    nl.save("model-f16.gguf", {name: down.astype("f2")}, metadata=model)
    imatrix.write("imatrix.gguf", {name: (rng.random((1, 256)), [1])}, 1, 512)
    nl.save("model-q4.gguf", {name: nl.weights.encode(down, "gguf:Q4_K")}, metadata=model)
    write({f"{DOWN}.weight": down}, folder="model")
    for folder, scheme in {"gptq": "gptq", "awq": "awq", "w4": "compressed-tensors"}.items():
        nl.weights.convert("model", folder, encode=scheme)
    os.mkdir("adapter")
    factors = {"lora_A.weight": down[:2], "lora_B.weight": down[:, :2]}
    nl.save("adapter/adapter_model.safetensors", layers(factors))
    with open("adapter/adapter_config.json", "w") as file:
        file.write('{"peft_type": "LORA", "lora_alpha": 2}')


def make_files(command):
    def option(name, default):
        return found[1] if (found := re.search(rf"{name} (\S+)", command)) else default

    rng = np.random.default_rng(0)
    if ".bin " in command:
        golden = rng.integers(-50, 50, (1, 85, 80, 80)).astype("f4")
        dtype = {"i8": "int8", "fp16": "float16"}[option("--from-dtype", "fp16")]
        dump = nl.asarray(golden).to(option("--from", "nChw16c"), dtype)
        golden = (golden - float(option("--zero-point", 0))) * float(option(r"--scale(?= \d)", 1))
        nl.save("dump.bin", dump)
        nl.save("npu.bin", dump)
        np.save("golden.npy", golden)
        np.savez("activations.npz", conv3=golden, bias=golden[0, 0, 0])
    if "device/" in command:
        bring_up(rng)
    model = {"conv.weight": rng.random((20, 3, 3, 3), "f4"), "norm.weight": rng.random(20, "f4")}
    for name in "model.safetensors", "packed.safetensors", "model.safetensors.index.json":
        nl.save(name, model)
    if ".gguf" in command or "model/" in command or "gptq/" in command:
        checkpoints(rng)
    np.save("weights.npy", rng.random((8, 64), "f4"))
    np.save("scales.npy", np.full((8, 2) if "--block-size" in command else 8, 0.2))
    with open("ops.py", "w") as file:
        file.write("import ndlayout as nl\nswish = lambda x: x / (1 + nl.exp(-x))\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_it_succeeds(command, tmp_path, monkeypatch):
    if EMULATOR and "--size" in command and "convert" in command:
        pytest.skip("compiling every encoder takes minutes under qemu")
    monkeypatch.chdir(tmp_path)
    make_files(command)
    inputs = set(tmp_path.iterdir())
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert result.output or set(tmp_path.iterdir()) - inputs


def test_each_command_has_an_example():
    assert {command.split()[0] for command in COMMANDS} == set(main.list_commands(_CONTEXT))
