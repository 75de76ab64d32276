"""The layouts that new arrays inherit from existing ones."""

from functools import lru_cache

from .errors import Shape
from .form import Form, Gap
from .layout import Layout, from_recipe
from .recipe import dense_recipe, recipe_of


def copy_layout(layout: Layout, itemsize: int) -> Layout:
    """The layout of a copy or cast: the same format, or else the same order and blocks, dense."""
    return _copy_layout(layout._form, itemsize)


@lru_cache(maxsize=1024)
def _copy_layout(form: Form, itemsize: int) -> Layout:
    recipe = recipe_of(form) or dense_recipe(form)
    if form.spacing and form.spacing.itemsize != itemsize:
        # An alignment holds for any item size. A fixed stride was chosen for the old one.
        recipe = recipe._replace(gaps=tuple(map(_alignment, recipe.gaps)), sized=False)
    return from_recipe(recipe, form.shape, itemsize)


def _alignment(gap: Gap | None) -> Gap | None:
    return gap if gap and gap.option == "align" else None


@lru_cache(maxsize=1024)
def dense_layout(layout: Layout, shape: Shape) -> Layout:
    """The digit order and blocks of `layout` for another shape of its rank, without gaps."""
    return from_recipe(dense_recipe(layout._form), shape, 1)
