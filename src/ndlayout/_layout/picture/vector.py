"""Draws a page as SVG.

It has its own background, so it reads on light and dark pages. It has no style sheet and no ids,
which a notebook would share among all its pictures.
"""

from html import escape

from .boxes import Box, Boxes, Role, printable, size
from .cells import Kind

_COLUMN, _LINE, _MARGIN = 7, 22, 18  # pixels
_FONT = "ui-monospace, SFMono-Regular, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_INK, _MUTED, _FAINT, _RULE, _PAPER = "#1f2328", "#59636e", "#afb8c1", "#d1d9e0", "#ffffff"

_WORDS = {
    Role.TITLE: 'font-weight="bold"',
    Role.HEADING: "",
    Role.NOTE: f'fill="{_MUTED}"',
}


def draw(boxes: Boxes, title: str) -> str:
    columns, lines = size(boxes)
    width, height = columns * _COLUMN + 2 * _MARGIN, lines * _LINE + 2 * _MARGIN - 8
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" font-family="{_FONT}" font-size="11.5" '
            f'fill="{_INK}">',
            f"<title>{escape(printable(title))}</title>",
            f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8" '
            f'fill="{_PAPER}" stroke="{_RULE}"/>',
            *map(_box, boxes),
            "</svg>\n",
        ]
    )


def _box(box: Box) -> str:
    x, y, width = _MARGIN + box.x * _COLUMN, _MARGIN - 4 + box.y * _LINE, box.width * _COLUMN
    middle = x + width / 2
    if isinstance(box.role, Kind):
        return _cell(box, x, y, width)
    if box.role in _WORDS:
        return _text(box.text, x, y + 3 if box.role is Role.HEADING else y, _WORDS[box.role])
    if box.role is Role.RULER:
        return _text(box.text, middle, y, f'text-anchor="middle" font-size="10" fill="{_MUTED}"')
    # Dots are drawn, since not every font has them.
    across, down = (5, 0) if box.role is Role.BREAK_ACROSS else (0, 5)
    dots = "".join(f"M{middle + n * across:g} {y + 11 + n * down}h.01" for n in (-1, 0, 1))
    return f'<path d="{dots}" stroke="{_MUTED}" stroke-width="2" stroke-linecap="round"/>'


def _cell(box: Box, x: int, y: int, width: int) -> str:
    inset = 1 if box.cell else 0  # the legend's swatches touch, and are lower
    left, top, inner = x + inset, y + (1 if box.cell else 4), width - 2 * inset
    height = _LINE - 2 * (top - y)
    if box.role in (Kind.GAP, Kind.UNKNOWN):  # room for the outline
        left, top, inner, height = left + 1, top + 1, inner - 2, height - 2
    rect = f'<rect x="{left}" y="{top}" width="{inner}" height="{height}" rx="{3 * inset}"'
    if box.role is Kind.ELEMENT:
        shapes = f'{rect} fill="{box.colour}"/>'
    elif box.role is Kind.PADDING:
        hatch = _hatch(left, top, inner, height)
        shapes = f'{rect} fill="#eff2f5"/><path d="{hatch}" stroke="{_FAINT}"/>'
    else:
        shapes = f'{rect} fill="{_PAPER}" stroke="{_RULE}"/>'
    if text := "?" if box.role is Kind.UNKNOWN else box.text:
        shapes += _text(text, x + width / 2, y, 'text-anchor="middle"')
    if not box.cell:
        return shapes
    kind, offset, index = box.cell.kind, box.cell.offset, box.cell.index
    what = f"[{', '.join(map(str, index))}]" if kind is Kind.ELEMENT else kind.value
    return f"<g><title>{what} at offset {offset}</title>{shapes}</g>"


def _hatch(x: int, y: int, width: int, height: int) -> str:
    """Diagonals from the top or right edge down to the left or bottom one."""
    strokes = []
    for reach in range(_COLUMN, width + height - 2, _COLUMN):
        right, top = min(reach, width), max(reach - width, 0)
        length = min(right, height - top)
        strokes.append(f"M{x + right} {y + top}l-{length} {length}")
    return "".join(strokes)


def _text(text: str, x: float, y: int, attributes: str) -> str:
    opening = f'text x="{x:g}" y="{y + 15}" {attributes}'.rstrip()
    return f"<{opening}>{escape(text)}</text>"
