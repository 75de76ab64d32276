"""The words and colours by which a picture tells elements apart."""

from collections.abc import Sequence

from ..errors import LayoutError
from ..form import Form
from ..formats import parse_with_letters
from ..pattern import LETTERS
from .cells import is_broadcast
from .tables import long_axes

# Light enough for dark text, so that the page's or the terminal's own colours do not matter.
# Neighbours differ in lightness as well as in hue.
PALETTE = (
    *("#8ec1f5", "#ffd08a", "#86d6a4", "#f9a8b4", "#cdbdf7", "#f3ea8c", "#74d0d8", "#e9c3a6"),
    *("#c3defb", "#f7b267", "#c2ebc0", "#fbd3e0", "#b39df0", "#d5d264", "#d6a584", "#b8eef0"),
)


class Labels:
    def __init__(self, form: Form, name: str | None, coloured: bool) -> None:
        self._axes, self._long = form.axes, long_axes(form)
        self.letters = _letters(name, form)
        # The same axis for every format of a shape, so that two pictures can be compared.
        channels = int(len(form.axes) > 3)
        varying = [n for n in self._long if form.axes[n].extent > 1]
        varying = [n for n in varying if not is_broadcast(form.axes[n])]
        self._palette = PALETTE if coloured else (None,)
        axis = channels if channels in varying else min(varying, default=None)
        self.coloured = axis if coloured else None

    def colour(self, index: Sequence[int]) -> str | None:
        number = 0 if self.coloured is None else index[self.coloured]
        return self._palette[number % len(self._palette)]

    def index(self, index: Sequence[object]) -> str:
        """Without the axes of extent 1."""
        entries = ("*" if is_broadcast(self._axes[n]) else str(index[n]) for n in self._long)
        return ",".join(entries) or ("0" if self._axes else "()")

    def index_letters(self) -> str:
        letters = [self.letters[number] for number in self._long]
        return ",".join(letters if len(letters) <= 8 else [letters[0], "...", letters[-1]])

    def plane(self, index: Sequence[int]) -> str:
        named = [f"{self.letters[n]}={index[n]}" for n in self._long if n < len(index)]
        return " ".join(named) if len(named) <= 3 else f"[{','.join(map(str, index))}]"

    def corner(self) -> str:
        """The axes down and across a plane."""
        return "\\".join(self.letters[number] for number in self._long[-2:])


def _letters(name: str | None, form: Form) -> Sequence[str]:
    """Those of a named tag or of a vendor's format; otherwise positional ones."""
    ndim, itemsize = len(form.axes), form.spacing.itemsize if form.spacing else None
    try:
        letters = parse_with_letters(name or "", form.shape, itemsize)[1]
    except LayoutError:
        letters = ""
    if len(letters) == ndim and letters.isalpha():
        return letters
    return LETTERS[:ndim] if ndim <= len(LETTERS) else [f"x{number}" for number in range(ndim)]
