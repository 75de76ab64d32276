"""Layouts as SVG and from `ndlayout show`. The oracle is pad, reshape and transpose."""

import re
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

import ndlayout as nl
from ndlayout._cli import main
from tests.support import generate, oracle
from tests.support.process import ROOT
from tests.support.systems import WINDOWS
from tests.support.views import random_view

SVG = "{http://www.w3.org/2000/svg}"
MANUAL = (ROOT / "docs" / "pictures.md").read_text()
PLAIN = dict.fromkeys(["FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR", "COLUMNS"])
TERMINAL = {**PLAIN, "FORCE_COLOR": "1", "TERM": "xterm-256color"}
PADDING = -1


def show(*arguments, env=PLAIN):
    return CliRunner().invoke(main, ["show", *map(str, arguments)], env=env)


def cells(svg):
    """What each cell's tooltip says that it is, its offset, its text and its colour."""
    found = []
    for group in ElementTree.fromstring(svg).iter(f"{SVG}g"):
        what, offset = group.findtext(f"{SVG}title").split(" at offset ")
        if what.startswith("["):
            what = tuple(map(int, re.findall(r"\d+", what)))
        text, colour = group.findtext(f"{SVG}text"), group.find(f"{SVG}rect").get("fill")
        found.append((what, int(offset), text, colour))
    return found


def numbered(shape, tag):
    """Memory, holding each element's number in C order."""
    return oracle.pack(np.arange(np.prod(shape)).reshape(shape), tag, PADDING).ravel()


def assert_tidy(svg):
    """No cell covers another or leaves the picture, which stays small."""
    root = ElementTree.fromstring(svg)
    rects = root.findall(f"{SVG}g/{SVG}rect")
    x, y, w, h = (np.array([int(r.get(k)) for r in rects]) for k in ("x", "y", "width", "height"))
    meet = (x < (x + w)[:, None]) & (y < (y + h)[:, None])
    assert (meet & meet.T).sum() == len(rects) < 800
    assert (x + w < int(root.get("width"))).all()
    assert (y + h < int(root.get("height"))).all()


@pytest.mark.parametrize("seed", range(generate.SEEDS * 2))
def test_every_cell_of_a_format_is_true(seed):
    rng = np.random.default_rng(seed)
    shape = generate.shape(rng, most=2000)
    tag = generate.tag(rng, len(shape))
    memory, svg = numbered(shape, tag), nl.Layout(tag, shape)._repr_svg_()
    assert_tidy(svg)
    for what, offset, _, _ in cells(svg):
        expected = PADDING if what == "padding" else np.ravel_multi_index(what, shape)
        assert memory[offset] == expected, (tag, shape)
    assert ("padding" in {what for what, *_ in cells(svg)}) == (PADDING in memory)


@pytest.mark.parametrize("seed", range(generate.SEEDS * 2))
def test_every_cell_of_a_view_is_true(seed):
    rng = np.random.default_rng(seed)
    shape = generate.shape(rng, most=2000)
    tag = generate.tag(rng, len(shape))
    memory, layout = numbered(shape, tag), nl.Layout(tag, shape)
    offsets = np.argsort(memory)[(memory == PADDING).sum() :].reshape(shape)
    for _ in range(3):
        method, arguments, function = random_view(rng, layout.shape)
        if method != "reshape":
            layout, offsets = getattr(layout, method)(*arguments), function(offsets, *arguments)
    svg, used = layout._repr_svg_(), set(offsets.ravel().tolist())
    assert_tidy(svg)
    for what, offset, _, _ in cells(svg):
        if isinstance(what, tuple):
            assert offsets[what] == offset
        else:
            assert offset not in used
            assert what == "gap" or (what == "padding" and memory[offset] == PADDING)


def test_a_small_layout_shows_each_element_twice_in_one_colour():
    found = cells(nl.Layout("nChw4c", (1, 6, 2, 3))._repr_svg_())
    memory, colours = numbered((1, 6, 2, 3), "aBcd4b").tolist(), set()
    for number, index in enumerate(np.ndindex(1, 6, 2, 3)):
        own = [(text, colour) for what, _, text, colour in found if what == index]
        texts = [str(memory.index(number)), ",".join(map(str, index[1:]))]
        assert [text for text, _ in own] == texts
        colours |= {(index[1], colour) for _, colour in own}
    assert len(colours) == len({colour for _, colour in colours}) == 6


def test_gaps_are_not_padding():
    found = cells(nl.Layout("Ab2a,align=a:16", (3, 2), "int16")._repr_svg_())
    assert {offset for what, offset, *_ in found if what == "padding"} == {9, 11}
    assert {offset for what, offset, *_ in found if what == "gap"} == {4, 5, 6, 7, 12, 13, 14, 15}


def test_a_large_shape_keeps_its_ends_and_the_edges_of_its_blocks():
    found = cells(nl.Layout("nChw16c", (1, 85, 80, 80))._repr_svg_())
    in_the_array = {what for what, offset, text, _ in found if text == str(offset)}
    assert {(0, 0, 0, 0), (0, 15, 0, 0), (0, 16, 0, 0), (0, 84, 79, 79)} <= in_the_array
    assert {"0,0,0", "16,0,0", "84,79,79"} <= {text for _, _, text, _ in found}


@pytest.mark.parametrize(
    "layout",
    [
        nl.Layout("C", ()),
        nl.Layout("C", (1,) * 32),
        nl.Layout("F", (3,) * 32),
        nl.Layout("C", (2**62,)),
        nl.Layout("OIhw4i16o4i", (10**6 + 1, 10**6 + 1, 999, 999)),
        nl.Layout("A1000000000000a", (5,)),
        nl.Layout("nChw16c", (9, 10**9, 999, 999))[::-2, 10**8 + 5 :: 7, 3],
        nl.Layout("C", ()).broadcast_to((10**9, 10**9)),
        nl.Layout.strided((10**9, 10**9), (2, 2), offset=10**15),
        nl.Layout.strided((10**9, 10**9), (1000003, 1000033)),
    ],
    ids=range(10),
)
def test_extreme_layouts(layout):
    svg = layout._repr_svg_()
    assert_tidy(svg)
    elements = {what: offset for what, offset, *_ in cells(svg) if isinstance(what, tuple)}
    assert {(0,) * layout.ndim, tuple(extent - 1 for extent in layout.shape)} <= elements.keys()
    assert all(layout.offset(index) == offset for index, offset in elements.items())


def test_a_search_that_would_take_long_says_so():
    layout = nl.Layout.strided((10**6,) * 3, (1000003, 1000033, 1000037))
    assert "not found" in {what for what, *_ in cells(layout._repr_svg_())}


def test_a_broadcast_axis_is_starred():
    found = cells(nl.Layout("C", (2,)).broadcast_to((3, 2))._repr_svg_())
    assert [text for _, _, text, _ in found] == [*"000111", "*,0", "*,1"]


def test_an_empty_layout():
    assert cells(nl.Layout("nChw8c", (1, 0, 3, 3))._repr_svg_()) == []
    assert "No elements" in show("C", "--shape", "3,0").stdout


def test_a_title_stays_text():
    from ndlayout._layout.picture import svg

    root = ElementTree.fromstring(svg(nl.Layout("C", (2,))._form, '<b>&"x"\x1b'))
    assert root.findtext(f"{SVG}title") == '<b>&"x" '
    assert "\x1c" not in show("ab\x1c", "--shape", "2,2").stdout


@pytest.mark.parametrize(
    ("format", "shape", "letters"),
    [
        ("hwio", "2,2,2,2", "o,i,h,w"),
        ("rknn:NC1HWC2,c2=4", "1,2,2,2", "c,h,w"),
        ("tvm:NCHW4c", "2,2,2,2", "n,c,h,w"),
        ("tvm:NK4n", "5,2", "n,k"),
        ("C", "5", "a"),
        ("xla:{0,1}", "2,2", "a,b"),
    ],
)
def test_axes_have_the_letters_of_the_format(format, shape, letters):
    assert f"gives its index {letters}\n" in show(format, "--shape", shape).stdout


def test_memory_as_text_reads_by_its_rulers():
    text = show("BA4a2b", "--shape", "(5, 3)").stdout
    left = text.splitlines()[3].index("Memory")
    columns, *rows = filter(None, (line[left:].split() for line in text.splitlines()[5:]))
    read = {int(row[0]) + int(at): cell for row in rows for at, cell in zip(columns, row[1:])}
    words = ["#" if n == PADDING else f"{n // 3},{n % 3}" for n in numbered((5, 3), "BA4a2b")]
    assert read == dict(enumerate(words))
    assert text.isascii()
    assert "\x1b" not in text


@pytest.mark.parametrize("width", [50, 80, 200])
@pytest.mark.skipif(WINDOWS, reason="a feigned terminal gets only 16 colours there")
def test_a_terminal_gets_colour_within_its_width(width):
    arguments = "nChw16c", "--shape", "1x85x80x80"
    text = show(*arguments, env={**TERMINAL, "COLUMNS": str(width)}).stdout
    assert len(set(re.findall(r"48;[\d;]+", text))) > 3  # background colours
    assert max(map(len, re.sub(r"\x1b\[[\d;]*m", "", text).splitlines())) <= width


def test_no_color_is_respected():
    text = show("nhwc", "--shape", "1,3,2,2", env={**TERMINAL, "NO_COLOR": "1"}).stdout
    assert "48;" not in text
    assert "colour" not in text


def test_svg_goes_to_a_file_or_to_standard_output(tmp_path):
    arguments, path = ("ab,align=a:8", "--shape", "2x3", "--dtype", "BF16"), tmp_path / "图 1.SVG"
    assert show(*arguments, "-o", path).output == ""
    assert path.read_text() == show(*arguments, "-o", "-").stdout
    assert path.read_text() == nl.Layout("ab,align=a:8", (2, 3), "bfloat16")._repr_svg_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nchw --shape 2,3", "it is for 4 axes, not 2"),
        ("ncnn --shape 3,4,4", "as in --dtype float32"),
        ("C --shape 99999999999,99999999999", "2**63"),
        ("C --shape 2 -o a.png", "end the name with .svg"),
        ("C --shape 2 -o missing/a.svg", "no such folder"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = show(*arguments.split())
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_examples_in_the_help_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"^ +ndlayout show (.*)", show("--help").stdout, re.MULTILINE)
    assert [show(*shlex.split(example)).exit_code for example in examples] == [0, 0]


def test_the_manual_shows_what_the_code_draws():
    """To redraw the pictures, run the manual's commands in docs/."""
    drawn = re.findall(r"^ndlayout show (.*) -o (\S+)$", MANUAL, re.MULTILINE)
    assert {name for _, name in drawn} == {p.name for p in (ROOT / "docs").glob("layout-*.svg")}
    for arguments, name in drawn:
        assert show(*arguments.split(), "-o", "-").stdout == (ROOT / "docs" / name).read_text()
    arguments, printed = re.search(r"\$ ndlayout show ([^\n]*)\n(.*?)```", MANUAL, re.S).groups()
    assert show(*arguments.split()).stdout == printed
