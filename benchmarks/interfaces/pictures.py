"""nl.image, beside OpenCV, Pillow and a few lines of NumPy."""

from functools import cache

import cv2
import numpy as np
from PIL import Image

import ndlayout as nl

from .case import cases

# A frame's size, the side of its tensor, and the number of boxes.
INPUTS = {"small": ((24, 32), 16, 4), "large": ((1080, 1920), 640, 100_000)}
OPENCV = (
    "cv2.dnn.blobFromImage({0}, 1 / 255, (side, side))",
    "np.multiply(cv2.split(cv2.resize({0}, (side, side))), 1 / 255, dtype='f4')[None]",
)
PILLOW = "np.multiply(np.asarray({}).transpose(2, 0, 1), 1 / 255, dtype='f4', order='C')[None]"
LETTERBOX = "letterbox(h, w, side)"
TABLE = {
    "image.to_tensor": ("nl.image.to_tensor(rgb, size=side)", *(t.format("rgb") for t in OPENCV)),
    "image.to_tensor, nv12": (
        "nl.image.to_tensor(nv12, pixel='nv12', size=side)",
        *(text.format("cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12)") for text in OPENCV),
    ),
    "image.to_tensor, Pillow": (
        "nl.image.to_tensor(picture, size=side, antialias=True)",
        PILLOW.format("picture.resize((side, side), Image.BILINEAR)"),
    ),
    "image.from_tensor": (
        "nl.image.from_tensor(planes)",
        "cv2.merge([cv2.convertScaleAbs(plane, alpha=255) for plane in planes])",
    ),
    "image.resize": (
        "nl.image.resize(planes, (side, side))",
        "[cv2.resize(plane, (side, side)) for plane in planes]",
        "torch.nn.functional.interpolate(torch.from_numpy(planes[None]), side, mode='bilinear')[0]",
    ),
    "image.placement": ("nl.image.placement((h, w), side, 'letterbox') => _.offset", LETTERBOX),
    "image.Frame": ("nl.image.Frame('nv12', (nv12[:h], nv12[h:]))",),
    "image.Frame.from_buffer": (
        "nl.image.Frame.from_buffer(raw, 'nv12', (h, w)) => _.planes[0]",
        "rows = np.frombuffer(raw, 'u1').reshape(-1, w); rows[:h], rows[h:] => _[0]",
    ),
    "image.Placement": ("nl.image.Placement(where.scale, where.offset, where.size)",),
    "image.Placement.to_frame": ("where.to_frame(boxes)", "(boxes - shift) / gain"),
    "image.Placement.to_tensor": ("where.to_tensor(boxes)", "boxes * gain + shift"),
    "image.Placements.to_frame": ("wheres.to_frame(batch)", "(batch - shift) / gain"),
    "image.Placements.to_tensor": ("wheres.to_tensor(batch)", "batch * gain + shift"),
    "image.Preprocessor": ("nl.image.Preprocessor(size=side, fit='letterbox')",),
    "image.Preprocessor.__call__": ("stretch(rgb)", *(text.format("rgb") for text in OPENCV)),
    "image.Preprocessor.placement": ("fit.placement((h, w)) => _.offset", LETTERBOX),
    "image.Preprocessor.from_config": ("nl.image.Preprocessor.from_config(config)",),
    "image.Preprocessor.inputs": (
        "siglip.inputs(picture) => _['pixel_values']",
        PILLOW.format("picture.resize((side, side), Image.BICUBIC)") + " * 2 - 1",
    ),
    "image.Preprocessor.tokens": ("qwen.tokens((h, w))",),
}
# OpenCV rounds to whole levels after each step.
ROUNDED = "image.to_tensor", "image.to_tensor, nv12", "image.Preprocessor.__call__"


def letterbox(height, width, side):
    gain = side / max(height, width)
    return (side - round(height * gain)) // 2, (side - round(width * gain)) // 2


@cache
def _variables(size):
    (h, w), side, count = INPUTS[size]
    rng = np.random.default_rng(0)
    rgb, nv12 = (rng.integers(16, 236, shape, np.uint8) for shape in [(h, w, 3), (h * 3 // 2, w)])
    picture, raw = Image.fromarray(rgb), nv12.tobytes()
    planes = rgb.transpose(2, 0, 1).astype("f4", "C") / 255

    stretch, fit = (nl.image.Preprocessor(size=side, fit=how) for how in ("stretch", "letterbox"))
    config = {
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": side, "width": side},
    }
    siglip = nl.image.Preprocessor.from_config(config)
    qwen = nl.image.Preprocessor.from_config({"image_processor_type": "Qwen2VLImageProcessor"})

    where = fit.placement((h, w))
    wheres = nl.image.Placements([where] * 2)
    boxes = np.sort(rng.random((count, 4), np.float32) * side)
    batch = boxes.reshape(2, -1, 4)
    gain, shift = side / w, np.array(where.offset[::-1] * 2, np.float32)
    return locals() | {"cv2": cv2, "Image": Image, "letterbox": letterbox}


CASES = cases(TABLE, _variables, dict.fromkeys(ROUNDED, 2 / 255))
