"""TVM's layouts, such as `NCHW16c` and `OIHW[4i4o]`."""

import re

from .errors import LayoutError
from .grammar import logical_order, parse_tag
from .pattern import Pattern

_PIECE = r"[0-9]+[a-z]"
_LAYOUT = re.compile(rf"(?:[A-Z]|{_PIECE}|\[(?:{_PIECE}){{2,}}\])+")
_DENSE_WEIGHTS = "nk"


def parse_tvm(text: str, options: list[str]) -> tuple[Pattern, str, list[str]]:
    """The pattern, the letters of its axes, and the options other than `src=`."""
    if not _LAYOUT.fullmatch(text):
        raise LayoutError(
            f"{text!r} is not TVM's spelling: whole axes are upper case, a piece is a number and "
            "a lower-case letter, and brackets hold two pieces or more, as in 'tvm:OIHW[4i4o]'"
        )
    axes = re.sub("[^A-Z]", "", text)
    sources = [option for option in options if option.lower().startswith("src=")]
    if sources:
        letters = sources[0].partition("=")[2].lower()
        if len(sources) > 1 or sorted(letters) != sorted(set(axes.lower())):
            raise LayoutError(
                f"cannot use {','.join(sources)!r}: one src= names each of the axes "
                f"{', '.join(axes)} once, in the order of the shape"
            )
    else:
        letters = logical_order(axes.lower(), _DENSE_WEIGHTS)
    if not letters:
        raise LayoutError(
            f"the axes {axes!r} have no usual order; give the order of the shape, as in "
            f"'tvm:{text},src={axes}'"
        )
    # Brackets make one physical axis of their pieces, and move nothing.
    pattern, _ = parse_tag(text.replace("[", "").replace("]", ""), letters)
    return pattern, letters, [option for option in options if option not in sources]
