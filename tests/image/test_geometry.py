"""Boxes, turns, mirrors and warps, and the way back from them."""

import copy
import inspect
import pickle

import cv2
import numpy as np
import pytest

import ndlayout as nl
from ndlayout.image import placement, to_tensor
from tests.support.arrays import assert_holds
from tests.support.frames import noise, pixels_of, sides, yuv_frame
from tests.support.generate import SEEDS, choice

RNG = np.random.default_rng


def box_in(rng, size):
    (y1, y2), (x1, x2) = (np.sort(rng.choice(side + 1, 2, replace=False)).tolist() for side in size)
    return x1, y1, x2, y2


def upright(picture, roi=None, rotate=0, mirror=False):
    x1, y1, x2, y2 = roi or (None,) * 4
    turned = np.rot90(picture[y1:y2, x1:x2], -rotate // 90)
    return np.ascontiguousarray(turned[:, ::-1] if mirror else turned)


@pytest.mark.parametrize("pixel", ["rgb", "nv12"])
@pytest.mark.parametrize("options", [{}, {"antialias": True}], ids=["points", "windows"])
def test_a_box_is_turned_and_mirrored_before_it_is_resized(engine, pixel, options):
    rng = RNG(SEEDS)
    for _ in range(10 * SEEDS if engine == "jit" else 8):
        own = sides(rng, 400, 20_000)
        frame = noise(rng, (*own, 3)) if pixel == "rgb" else yuv_frame(rng, pixel, own)[0]
        picture = pixels_of(to_tensor(frame, scale=1, roi=(0, 0, *own[::-1]))).astype("u1")
        turn = {
            "roi": box_in(rng, own),
            "rotate": choice(rng, [0, 90, 180, 270, -90]),
            "mirror": rng.random() < 0.5,
        }
        fit = {
            "size": sides(rng, 100),
            "fit": choice(rng, ["stretch", "letterbox", "crop"]),
            "fill": 7,
        }
        expected = to_tensor(upright(picture, **turn), **fit, **options)
        assert np.array_equal(to_tensor(frame, **turn, **fit, **options), expected), (
            own,
            turn,
            fit,
        )


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
def test_turning_without_a_resize(rotate):
    frame, _ = yuv_frame(RNG(0), "nv12", (9, 14))
    picture = pixels_of(to_tensor(frame))
    for turn in {"mirror": True}, {}, {"roi": (3, 1, 13, 8)}:
        assert np.array_equal(
            pixels_of(to_tensor(frame, rotate=rotate, **turn)),
            upright(picture, rotate=rotate, **turn),
        )


@pytest.mark.parametrize("options", [{}, {"antialias": True, "fit": "letterbox"}])
def test_a_batch_of_boxes_is_one_launch(options):
    rng, frame = RNG(0), noise(RNG(0), (200, 300, 3))
    boxes = np.array([box_in(rng, (200, 300)) for _ in range(33)])
    report = nl.explain(to_tensor, frame, roi=boxes, size=40, **options)
    assert report.engines == ("jit",) and report.count("samples") == 1
    singly = [to_tensor(upright(frame, tuple(box)), size=40, **options) for box in boxes]
    assert_holds(
        to_tensor(frame, roi=boxes + 0.2, size=40, layout="Acdb8a", **options),
        np.concatenate(singly),
    )
    for none in boxes[:0], []:
        assert to_tensor(frame, roi=none, size=40, **options).shape == (0, 3, 40, 40)


def test_each_frame_of_a_batch_may_have_its_box():
    frames, boxes = noise(RNG(0), (3, 20, 30, 3)), [(0, 0, 9, 9), (5, 6, 30, 20), (1, 1, 3, 4)]
    expected = np.concatenate([to_tensor(f, roi=box, size=8) for f, box in zip(frames, boxes)])
    for batch in frames, list(frames), [frames[:2], frames[2]]:
        assert np.array_equal(to_tensor(batch, roi=boxes, size=8), expected)
    assert np.array_equal(to_tensor(frames, roi=boxes[1], size=8)[1], expected[1])


def matrix_in(rng, own, size):
    matrix = cv2.getRotationMatrix2D(
        np.array(own[::-1]) / 2, rng.uniform(0, 360), rng.uniform(0.4, 2)
    )
    matrix[:, 2] += np.subtract(size, own)[::-1] / 2 + rng.uniform(-3, 3, 2)
    return matrix


@pytest.mark.parametrize("pixel", ["rgb", "gray", "i420"])
def test_warps_are_opencvs(engine, pixel):
    rng = RNG(0)
    for own, size in ((50, 71), (40, 45)), ((3, 2), (5, 6)):
        frame = (
            yuv_frame(rng, pixel, own)[0]
            if pixel == "i420"
            else noise(rng, (*own, 3)[: 2 + (pixel == "rgb")])
        )
        picture = pixels_of(to_tensor(frame, pixel=pixel, scale=1)).copy()
        matrices = [matrix_in(rng, own, size) for _ in range(4)]
        tensor = to_tensor(
            frame, pixel=pixel, affine=matrices, size=size, fill=(9, 99, 199), scale=1
        )
        for image, matrix in zip(tensor, matrices):
            expected = cv2.warpAffine(picture, matrix, size[::-1], borderValue=(9, 99, 199))
            assert np.abs(pixels_of(image[None]) - expected).max() < 0.02


def test_the_nearest_pixel_of_a_warp_and_one_far_away(engine):
    frame, matrix = noise(RNG(0), (50, 71, 3)), matrix_in(RNG(1), (50, 71), (40, 45))
    actual = pixels_of(to_tensor(frame, affine=matrix, size=(40, 45), resample="nearest", scale=1))
    assert np.array_equal(actual, cv2.warpAffine(frame, matrix, (45, 40), flags=cv2.INTER_NEAREST))
    for far in [[1, 0, 1e300], [0, 1, -1e12]], [[1e-150, 0, 5.5], [0, 1e-150, 5.5]]:
        assert (to_tensor(frame, affine=far, fill=3, scale=1) == 3).all()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_placement_finds_a_patch_again(seed):
    rng, frame, patch = RNG(seed), np.zeros((120, 160), "u1"), (70, 50, 94, 66)
    frame[50:66, 70:94] = 255
    for _ in range(12):
        options = {
            "roi": rng.integers((20, 0, 125, 100), (40, 20, 145, 120)),
            "rotate": 90 * rng.integers(4),
        }
        options |= {
            "mirror": rng.random() < 0.5,
            "fit": choice(rng, ["stretch", "letterbox", "crop"]),
        }
        options = choice(
            rng,
            [
                options,
                options | {"fit": "stretch", "shortest_edge": 95},
                {"affine": matrix_in(rng, frame.shape, (80, 90))},
            ],
        )
        image = np.asarray(to_tensor(frame, pixel="gray", size=(80, 90), **options))[0, 0]
        where, (ys, xs) = placement(frame.shape, (80, 90), **options), np.indices(image.shape) + 0.5
        centre = (image * xs).sum() / image.sum(), (image * ys).sum() / image.sum()
        assert np.abs(where.to_frame(centre) - (82, 58)).max() < 0.35, options
        assert np.allclose(where.matrix @ (82, 58, 1), where.to_tensor((82, 58)))
        found = (
            xs[image > 0.5].min(),
            ys[image > 0.5].min(),
            xs[image > 0.5].max(),
            ys[image > 0.5].max(),
        )
        assert np.abs(where.to_tensor(patch) - found).max() < 2.5, options


def test_placement_has_the_defaults_of_to_tensor():
    shared = inspect.signature(placement).parameters.keys() - {"frame_size", "pixel"}
    for name in shared:
        defaults = (inspect.signature(f).parameters[name].default for f in (placement, to_tensor))
        assert len(set(defaults)) == 1, name
    assert placement((1080, 1920), 640).to_frame([0, 0, 640, 640]).tolist() == [0, 0, 1920, 1080]


def test_a_placement_is_its_whole_mapping():
    turns = {}, {"mirror": True}, {"rotate": 180}, {"affine": [[1, 0, 2], [0, 1, 0]]}
    each = [placement((8, 8), 8, **turn) for turn in turns]
    assert len(set(each)) == len(set(map(repr, each))) == len(turns)
    for where in each:
        assert each.count(where) == 1
        assert where == pickle.loads(pickle.dumps(where)) == copy.copy(where)
        assert where == nl.image.Placement(where.scale, where.offset, where.size, where.matrix)
    with pytest.raises(AttributeError):
        each[0].offset = 1, 1


def test_sizes_may_be_whole_floats():
    frame = noise(RNG(0), (30, 40, 3))
    expected = to_tensor(frame, size=8, shortest_edge=10)
    for size in 8.0, (8.0, 8), np.float32([8, 8]):
        assert np.array_equal(to_tensor(frame, size=size, shortest_edge=10.0), expected)
    assert placement((30.0, 40.0), 8.0, resized=9.0) == placement(frame, 8, resized=9)
    for size in 8.5, np.nan, (8, np.inf):
        with pytest.raises(TypeError, match="size must be an integer"):
            to_tensor(frame, size=size)


def test_placements_of_a_batch():
    boxes = np.array([(10, 20, 110, 70), (0, 0, 30, 40)])
    each = placement((200, 200), 50, "stretch", roi=boxes, rotate=90)
    assert len(each) == 2 and np.allclose(each.to_frame([(0, 0, 50, 50)] * 2), boxes)
    assert each[0].to_frame([0, 0]).tolist() == [10, 70]
    with pytest.raises(ValueError, match="there are 2 images"):
        each.to_frame([0, 0, 1, 1])


@pytest.mark.parametrize("quantize", [(0.0187, -14), ((0.01, 0.02, 0.03), (1, 2, 3))])
@pytest.mark.parametrize("size", [None, (20, 31)])
def test_quantize_is_nl_quantize_of_the_tensor(quantize, size):
    frame, options = (
        noise(RNG(0), (30, 40, 3)),
        {"mean": 0.45, "std": 0.22, "size": size, "fit": "letterbox"},
    )
    expected = nl.quantize(to_tensor(frame, **options), *quantize, axis=1)
    assert_holds(
        to_tensor(frame, quantize=quantize, layout="nChw16c", **options), np.asarray(expected)
    )


def test_traced_boxes_are_checked_when_they_are_known():
    frame, boxes = noise(RNG(0), (30, 40, 3)), np.float32([(1, 2, 15, 10), (0, 0, 20, 15)])
    crops = nl.fuse(lambda frame, boxes: to_tensor(frame, roi=boxes * 2, size=9, fit="letterbox"))
    assert np.array_equal(
        crops(frame, boxes), to_tensor(frame, roi=boxes * 2, size=9, fit="letterbox")
    )
    for wrong, words in (boxes * 1e6, "leaves"), (boxes * np.nan, "leaves"), (boxes * 0, "empty"):
        with pytest.raises(ValueError, match=words):
            crops(frame, wrong)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"roi": (5, 5, 5, 9)}, r"roi = \(5, 5, 5, 9\) is empty"),
        (
            {"roi": [(0, 0, 4, 4), (0, -1, 4, 4)]},
            r"roi\[1\] = \(0, -1, 4, 4\) leaves the frame, which is 40 wide",
        ),
        ({"roi": (0, 0, np.nan, 4)}, "leaves the frame"),
        ({"roi": np.ones((2, 6))}, r"boxes\[:, :4\]"),
        ({"roi": [(0, 0, 4, 4), (0, 0, 5, 5)], "size": None}, "pass one size="),
        ({"affine": [[1, 2, 0], [2, 4, 0]]}, "singular"),
        ({"affine": [np.eye(2, 3), np.eye(2, 3) * np.nan]}, r"affine\[1\].*not finite"),
        ({"affine": np.eye(3)}, r"\(2, 3\)"),
        ({"affine": np.eye(2, 3), "rotate": 90}, "into the matrix"),
        ({"affine": np.eye(2, 3), "antialias": True}, "antialias=False"),
        ({"rotate": 45}, "multiple of 90"),
        ({"shortest_edge": 9, "fit": "letterbox"}, "only one"),
        ({"resample": "cubic"}, "bilinear, bicubic"),
        ({"quantize": 0.5}, r"\(scale, zero_point\)"),
        ({"quantize": (0, 0)}, "not zero"),
        ({"quantize": (1, 128)}, "-128 to 127"),
        ({"quantize": (1, 0), "dtype": "f4"}, "int8 or uint8"),
    ],
)
def test_bad_geometry_names_its_cause(options, words):
    with pytest.raises((ValueError, TypeError), match=f"to_tensor: .*{words}"):
        to_tensor(np.zeros((30, 40, 3), "u1"), **{"size": 8} | options)


def test_a_corner_has_its_borders_below_and_to_the_right(engine):
    frame = np.full((10, 20, 3), 200, "u1")
    tensor = np.asarray(to_tensor(frame, size=(9, 8), fit="corner", fill=114, scale=1))[0, 0]
    assert np.array_equal(tensor, [[200] * 8] * 4 + [[114] * 8] * 5)
    where = placement(frame, (9, 8), "corner")
    assert (where.offset, where.size) == ((0, 0), (4, 8))


def test_boxes_are_clipped_to_the_frame_on_request():
    where = placement((100, 200), 50, "letterbox")
    boxes = np.float32([[-5, 0, 25, 60], [10, 0, 20, 5]])
    assert where.to_frame(boxes, clip=True).tolist() == [[0, 0, 100, 100], [40, 0, 80, 0]]
    each = placement((100, 200), 50, roi=[(0, 0, 200, 100)])
    assert each.to_frame([[[60, -1]]], clip=True).tolist() == [[[200, 0]]]
    assert where.to_frame(np.zeros((0, 4)), clip=True).shape == (0, 4)


@pytest.mark.parametrize("columns", [1, 3, 5, 6, 84])
def test_rows_that_are_no_points_or_boxes_are_refused(columns):
    with pytest.raises(ValueError, match=r"leave out scores and classes"):
        placement((100, 200), 50).to_frame(np.ones((2, columns)))
