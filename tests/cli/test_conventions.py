"""What all commands share."""

import io
import os
import subprocess
import sys

import click
import numpy as np
import pytest
from click.testing import CliRunner

from ndlayout._cli import main
from ndlayout._cli.terminal import dtype_option, progress_bar, shape_option, size_option
from tests.support.process import run_python
from tests.support.systems import needs_pipes


@pytest.mark.parametrize("command", main.list_commands(None))
def test_help_has_an_example(command):
    text = CliRunner().invoke(main, [command, "--help"]).output
    assert f"ndlayout {command} " in text.partition("Example")[2]


@pytest.mark.parametrize(
    ("parse", "expected", "spellings"),
    [
        (shape_option, (1, 3, 8), ["1,3,8", "1x3X8", "(1, 3, 8)", "[1 3 8]", "1 x 3 x 8"]),
        (shape_option, (5,), ["5", "(5,)", "torch.Size([5])"]),
        (shape_option, (), ["()", ""]),
        (dtype_option, "int8", ["i8", "s8", "INT8"]),
        (dtype_option, "uint8", ["u8", "torch.uint8"]),
        (dtype_option, "int32", ["i32", "int"]),
        (dtype_option, "float16", ["f16", "FP16", "half"]),
        (dtype_option, "float32", ["f32", "float", "<f4"]),
        (dtype_option, "bfloat16", ["bf16", "bfloat16"]),
        (dtype_option, "float8_e4m3fn", ["e4m3", "F8_E4M3", "float8_e4m3fn"]),
        (size_option, 4096, ["4096", "0x1000", "4KiB", "4.096 kB"]),
        (size_option, 1_500_000_000, ["1.5GB", "1500M"]),
    ],
)
def test_spellings(parse, expected, spellings):
    assert [parse(None, None, text) for text in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (shape_option, ["1,,3", "1,-3", "1.5", "x3"]),
        (dtype_option, ["f8", "f2", "u1"]),
        (size_option, ["-1", "1.5", "4 pages", "1,000"]),
    ],
)
def test_what_is_unclear_is_refused(parse, texts):
    for text in texts:
        with pytest.raises(click.BadParameter, match=text):
            parse(None, None, text)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("Converting", 4) as advance:
        advance(2)
    assert "50%" in stream.getvalue() if terminal else not stream.getvalue()


def test_convert_starts_without_what_it_does_not_need(tmp_path):
    run_python(f"""
        import sys
        from ndlayout._cli import main
        nl.save(path := {str(tmp_path / "a.npy")!r}, [1.0])
        main(["convert", path, path], standalone_mode=False)
        assert not {{"rich", "ml_dtypes", "ndlayout._guess"}} & set(sys.modules)
    """)


@needs_pipes
@pytest.mark.parametrize(("redirection", "status"), [(">&-", 0), (">&- 2>&-", 0), ("", 141)])
def test_an_output_that_nobody_reads(redirection, status, tmp_path):
    np.save(path := tmp_path / "a.npy", np.float32([1, 2]))
    command = [sys.executable, "-m", "ndlayout", "convert", path, path, "--dtype", "f16"]
    reader, writer = os.pipe()
    os.close(reader)
    shell = ["sh", "-c", f'"$@" {redirection}', "sh"]
    done = subprocess.run([*shell, *command], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")
    assert np.load(path).dtype == np.float16
