"""These tests have a process of their own, since the others must not find torchvision."""

from importlib.resources import files

import PIL.Image
import pytest

from tests.support import torchvision

torchvision.enable()


@pytest.fixture(scope="session")
def folder():
    """Of scikit-image's photographs, which are in the public domain or under CC0."""
    return files("skimage") / "data"


@pytest.fixture(scope="session")
def photographs(folder):
    cat, rocket, retina = (
        PIL.Image.open(folder / name).convert("RGB")
        for name in ("chelsea.png", "rocket.jpg", "retina.jpg")
    )
    return [
        cat,
        rocket.crop((3, 0, 640, 421)).transpose(PIL.Image.ROTATE_90),
        retina.crop((0, 100, 1411, 611)),
        retina.crop((300, 0, 777, 1409)),
        cat.crop((200, 100, 237, 141)),
    ]


@pytest.fixture(scope="session")
def oddities(folder, photographs):
    """Transparent, grey, in a palette, and tiny."""
    clear = photographs[0].copy()
    clear.putalpha(PIL.Image.radial_gradient("L").resize(clear.size))
    tiny = [photographs[0].crop((200, 100, 200 + w, 100 + h)) for h, w in ((2, 2), (5, 2), (7, 13))]
    return [
        clear,
        clear.convert("LA"),
        PIL.Image.open(folder / "coins.png"),
        clear.quantize(),
        *tiny,
    ]
