"""`Preprocessor`: the settings of `to_tensor`, kept, or what a model's config describes."""

import os
from collections.abc import Mapping
from typing import Any, final

import numpy as np

from .._array.array import Array
from ._fits import as_size
from ._geometry import frame_size_of, placed, placement
from ._models import files, inputs
from ._models.families import VIDEO_KEYS
from ._models.inputs import Reading
from ._models.processor import Processor
from ._opening import Opened, opens
from ._overrides import overridden
from ._to_tensor import DEFAULTS, check_settings, to_tensor

_PICKLE_VERSION = 3


@final
class Preprocessor:
    """Keywords of `to_tensor`, kept for reuse. Call it on a frame, or give it to `nl.export`.

    >>> Preprocessor(size=224, shortest_edge=256, antialias=True)
    Preprocessor(size=224, shortest_edge=256, antialias=True)
    """

    __slots__ = ("_of_videos", "_overrides", "_processor", "_reading", "_settings", "_video")
    _processor: Processor | None  # if it comes from a config of transformers
    _video: tuple[Any, ...] | None  # the state of that model's Processor for videos
    _overrides: list[dict[str, Any]]  # keywords of `to_tensor`, each set over those before

    def __init__(self, **settings: Any) -> None:
        try:
            self._set(None, None, [settings])
        except (ValueError, TypeError) as error:
            raise type(error)(f"Preprocessor: {error}") from None

    def _set(
        self,
        processor: Processor | None,
        video: tuple[Any, ...] | None,
        overrides: list[dict[str, Any]],
    ) -> "Preprocessor":
        self._processor, self._video, self._overrides = processor, video, overrides
        self._settings = processor.settings if processor else {}
        for keywords in overrides:
            self._settings = overridden(self._settings, keywords)
        if processor and (names := self._moving()):
            _check_takes(processor, names)
        check_settings(self._settings)
        self._reading: Reading | None = None
        self._of_videos: Preprocessor | None = None
        return self

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Mapping[str, Any], /, **settings: Any
    ) -> "Preprocessor":
        """The preprocessing that a model's config describes.

        `config` is a model's folder, a preprocessor_config.json of transformers, a config.json of
        timm, or the contents of one. A setting that cannot be honoured raises a ValueError.

        `settings` override the config's: keywords of `to_tensor`, or the config's own keys.
        `backend="torchvision"` gives the pixels of transformers' default back end. With another
        `order`, each mean and std stays with its colour. `fit`, `shortest_edge` and `resized` each
        replace the config's way of resizing.

        >>> timm = {"input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": 0.95}
        >>> Preprocessor.from_config(timm).settings["shortest_edge"]
        235
        """
        where = ""
        try:
            configs = files.configs_at(config)
            where = f"{configs.where}: "
            if (timm := files.timm_settings(configs)) is None:
                parts = files.image_processor(configs, settings), files.video_state(configs)
                step = object.__new__(cls)._set(*parts, [])
        except (ValueError, TypeError) as error:
            raise ValueError(f"from_config: {where}{error}") from None
        if timm is not None:
            return cls(**overridden(timm, settings))
        try:
            return step._with(settings)
        except (ValueError, TypeError) as error:
            raise _named("from_config", error) from None

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of its keywords for `to_tensor`. They leave out any rule for sizes or tiles."""
        return dict(self._settings)

    def __call__(self, image: Any, **settings: Any) -> Array:
        """The tensor of `image`. These settings override the kept ones, as in `from_config`."""
        if not (processor := self._processor):
            return to_tensor(image, **overridden(self._settings, settings))
        if processor.geometry is None or any(self._is_key(*pair) for pair in settings.items()):
            step = self._with(settings)
            return step.inputs(image)["pixel_values"] if step._is_arranged else step(image)
        keywords = overridden(self._settings, settings)
        if "background" in keywords and not (self._keeps_alpha or "background" in settings):
            image = _as_transformers_opens(image, keywords.get("exif"))
        return to_tensor(image, **keywords)

    def inputs(
        self,
        images: Any = None,
        *,
        videos: Any = None,
        return_tensors: str | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """What the model takes of pictures or videos, under transformers' keys.

        `images` is a picture, a list, or a list for each prompt. `videos` is one video or a list,
        and each is its frames. The values are Arrays, or with `return_tensors`, "np" or "pt", those
        libraries' views of them. `settings` are as for `from_config`.

        >>> qwen = Preprocessor.from_config({"image_processor_type": "Qwen2VLImageProcessor"})
        >>> made = qwen.inputs([np.zeros((480, 640, 3), "u1"), np.zeros((100, 70, 3), "u1")])
        >>> made["pixel_values"].shape, made["image_grid_thw"].tolist()
        ((1596, 1176), [[1, 34, 46], [1, 8, 4]])
        """
        try:
            if images is None and videos is None:
                raise ValueError("there are no pictures; pass images or videos=")
            self._check_size(settings)
            # Videos alone refuse a key that only pictures have.
            step = (self._for_videos() if images is None else self)._with(settings)
            arrays = {} if images is None else step._of_images(images)
            if videos is not None:
                step = step if images is None else step._for_videos()
                arrays |= step._arranged(inputs.videos_of(videos, step._read()))
            return inputs.converted(arrays, return_tensors)
        except (ValueError, TypeError) as error:
            raise _named("inputs", error) from None

    def tokens(self, size: Any, /, *, frames: int | None = None, **settings: Any) -> int:
        """How many tokens stand for a picture or its (height, width), or for a video of `frames`.

        >>> qwen = Preprocessor.from_config({"image_processor_type": "Qwen2VLImageProcessor"})
        >>> qwen.tokens((480, 640)), qwen.tokens((480, 640), frames=5)
        (391, 1173)
        """
        try:
            self._check_size(settings)
            step = (self if frames is None else self._for_videos())._with(settings)
            if not step._processor or step._moving():
                raise ValueError(
                    "only a config of transformers, at its own sizes, says how many there are"
                )
            count = 1 if frames is None else as_size(frames, "frames")[0]
            return step._processor.tokens(
                frame_size_of(size, None, step._settings.get("exif")), count
            )
        except (ValueError, TypeError) as error:
            raise _named("tokens", error) from None

    def for_transformers(self) -> Any:
        """An image processor of transformers that makes its pixels here.

        It is of the model's own class, so it can replace `processor.image_processor`.
        """
        from ._models.stand_in import stand_in

        if not self._processor:
            raise TypeError(
                "for_transformers: this Preprocessor is not from a config of transformers"
            )
        return stand_in(self._processor, self._merged())

    def placement(self, frame: Any, **settings: Any) -> Any:
        """`nl.image.placement` for the same call."""
        step = self._with(settings)
        if step._processor and step._is_arranged:
            size = frame_size_of(frame, step._settings.get("pixel"), step._settings.get("exif"))
            grids = step._processor.of_size(size)["pixel_values"].grids
            pictures = [grid.picture for grid in grids if grid.picture]
            if len(pictures) > 1:
                raise TypeError(
                    f"{step._processor.name} shows a picture several times, so it has no one place"
                )
            return placed(pictures[0], size)
        names = step._settings.keys() & {"size", "fit", *(placement.__kwdefaults__ or ())}
        return placement(frame, **{name: step._settings[name] for name in names})

    @property
    def _is_arranged(self) -> bool:
        """Whether it does more than `to_tensor` can."""
        return self._processor is not None and self._processor.geometry is None

    @property
    def _keeps_alpha(self) -> bool:
        """transformers drops a file's, unless the caller asks for a background."""
        return any("background" in keywords for keywords in self._overrides)

    def _merged(self) -> dict[str, Any]:
        return {name: value for keywords in self._overrides for name, value in keywords.items()}

    def _moving(self) -> set[str]:
        """The overrides that put pixels elsewhere than the model's own processor does."""
        return self._merged().keys() - inputs.KEYWORDS

    def _is_key(self, name: str, value: Any) -> bool:
        if self._processor and self._processor.is_key(name, value):
            return True
        return bool(self._video and name in VIDEO_KEYS)

    def _check_size(self, settings: dict[str, Any]) -> None:
        size, processor = settings.get("size"), self._processor
        if (
            size is not None
            and processor
            and not (processor.only_stretches or self._is_key("size", size))
        ):
            raise ValueError(
                f"size={size!r} has two meanings for this model; pass a dict, as in "
                "size={'shortest_edge': 256}, or crop_size="
            )

    def _with(self, settings: dict[str, Any]) -> "Preprocessor":
        if not settings:
            return self
        processor, video = self._processor, self._video
        keys = {k: v for k, v in settings.items() if self._is_key(k, v)}
        if processor and processor.only_stretches and settings.get("size") is not None:
            keys["size"] = settings["size"]  # which means the same either way
        if processor and keys:
            processor = processor.overridden(keys)
            video = video and (*video[:-1], video[-1] | keys)
        others = {name: value for name, value in settings.items() if name not in keys}
        return object.__new__(Preprocessor)._set(processor, video, [*self._overrides, others])

    def _for_videos(self) -> "Preprocessor":
        if not self._video:
            raise TypeError(
                "this model's videos are not known; those of Qwen2-VL, 2.5-VL and 3-VL are"
            )
        if not self._of_videos:
            self._of_videos = object.__new__(Preprocessor)._set(
                Processor(*self._video), None, self._overrides
            )
        return self._of_videos

    def _read(self) -> Reading:
        self._reading = self._reading or inputs.reading_of(self._settings, self._keeps_alpha)
        return self._reading

    def _of_images(self, images: Any) -> dict[str, Any]:
        if not self._processor or self._moving():
            return {"pixel_values": self(images)}
        return self._arranged(inputs.samples_of(images, self._read()))

    def _arranged(self, samples: Any) -> dict[str, Any]:
        processor = self._processor
        assert processor
        return inputs.arrays_of(
            processor.family.arrangement(processor.config, samples), self._read()
        )

    def __repr__(self) -> str:
        keywords = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        if self._processor and self._is_arranged:
            return f"<Preprocessor of {self._processor.name}: {keywords}>"
        return f"Preprocessor({keywords})"

    def __getstate__(self) -> tuple[Any, ...]:
        return (
            _PICKLE_VERSION,
            self._processor and self._processor.state,
            self._video,
            self._overrides,
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, *parts = state
        if version not in (1, 2, _PICKLE_VERSION):
            raise ValueError(
                f"this Preprocessor was pickled in version {version}; upgrade ndlayout"
            )
        if version < _PICKLE_VERSION:
            parts = [None, None, [_from_version_1(*parts) if version == 1 else parts[0]]]
        processor, video, overrides = parts
        self._set(processor and Processor(*processor), video, overrides)


def _check_takes(processor: Processor, names: set[str]) -> None:
    keys = ", ".join(processor.family.defaults)
    if unknown := names - DEFAULTS.keys():
        usual = inputs.KEYWORDS if processor.geometry is None else DEFAULTS
        others = ", ".join(sorted({*usual} - {*processor.family.defaults}))
        raise TypeError(f"there is no keyword {min(unknown)!r}; there are {keys}, {others}")
    if processor.geometry is None:
        raise TypeError(
            f"{processor.name} says itself where each pixel goes, so it takes no {min(names)}=; "
            f"its config has {keys}"
        )


def _named(function: str, error: Exception) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{function}: {error}")


def _as_transformers_opens(image: Any, exif: bool | None) -> Any:
    if type(image) in (list, tuple):
        return [_as_transformers_opens(entry, exif) for entry in image]
    return Opened(image, exif, keeps_alpha=False) if opens(image) else image


def _from_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """There the scale was 1/255 for every frame, and a zero point's dtype meant nothing."""
    settings = {"scale": 1 / 255} | settings
    if settings.get("quantize") is not None:
        scale, zero_point = settings["quantize"]
        settings["quantize"] = scale, np.asarray(zero_point).tolist()
    return settings
