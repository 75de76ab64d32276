"""`ndlayout show`."""

from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from .._dtypes import DType
from .._layout import Layout, picture
from .._layout.picture.boxes import Box, Boxes, Role, size
from .._layout.picture.cells import Kind
from .._layout.picture.page import arrange
from .terminal import dtype_option, shape_option

_PIPE_WIDTH = 100

# Without colour, these alone tell the cells apart.
_MARKS = {
    Kind.PADDING: "#",
    Kind.GAP: "-",
    Kind.UNKNOWN: "?",
    Role.BREAK_ACROSS: "..",
    Role.BREAK_DOWN: ":",
}
_STYLES = {Role.TITLE: "bold", Role.HEADING: "", Kind.ELEMENT: ""}


@click.command(short_help="Draw a layout.")
@click.argument("format")
@click.option("--shape", required=True, callback=shape_option, help="The logical shape.")
@click.option("--dtype", callback=dtype_option, help="For a format that counts bytes.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Write SVG to this .svg file, or to - for standard output.",
)
def show(format: str, shape: tuple[int, ...], dtype: DType | None, output: Path | None) -> None:
    """Draws FORMAT: the logical array with each element's offset, and memory with each one's index.

    Padding and gaps are marked. A large shape keeps its ends and the edges of its blocks.

    \b
    Examples:
      ndlayout show nChw4c --shape 1,6,2,3
      ndlayout show hwc,align=h:16 --shape 3x4x4 --dtype uint8 -o frame.svg
    """
    if output and str(output) != "-" and output.suffix.lower() != ".svg":
        raise ValueError(f"show writes SVG, not {output.name!r}; end the name with .svg")
    try:
        layout = Layout(format, shape, dtype)
    except ValueError as error:
        raise ValueError(str(error).replace("dtype='float32'", "--dtype float32")) from None
    title = repr(layout)[1:-1]
    if output is None:
        console = Console()
        width = console.width if console.is_terminal else _PIPE_WIDTH
        coloured = console.color_system is not None and not console.no_color
        for line in _lines(arrange(layout._form, title, format, width, coloured)):
            if not coloured:  # with colour, a cell's last space is a part of it
                line.rstrip()
            console.print(line, soft_wrap=True)
    elif str(output) == "-":
        click.echo(picture.svg(layout._form, title, format), nl=False)
    else:
        from .._files.transaction import replacing  # slow to load

        with replacing(output) as file:
            file.write(picture.svg(layout._form, title, format).encode())


def _lines(boxes: Boxes) -> list[Text]:
    lines = [Text() for _ in range(size(boxes)[1])]
    for box in sorted(boxes, key=lambda box: box.x):
        line = lines[box.y]
        line.append(" " * (box.x - len(line)))
        line.append(_text(box), _style(box))
    return lines


def _text(box: Box) -> str:
    text = _MARKS.get(box.role, box.text)
    # Numbers line up at the right, a space from the edge of their cell.
    return text if len(text) == box.width else f"{text} ".rjust(box.width)


def _style(box: Box) -> str:
    return f"#000000 on {box.colour}" if box.colour else _STYLES.get(box.role, "dim")
