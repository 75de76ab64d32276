"""A layout's picture: the logical grid beside memory order.

`tables` chooses which `cells` to show, and `page` places them and their `labels` as `boxes` on a
grid of characters. `vector` draws that as SVG, and the command line prints it, so the two agree.
"""

from ..form import Form
from . import page, vector

SVG_WIDTH = 140  # characters


def svg(form: Form, title: str, name: str | None = None) -> str:
    """`name` is the format as the user wrote it, whose letters then label the axes."""
    return vector.draw(page.arrange(form, title, name, SVG_WIDTH), title)
