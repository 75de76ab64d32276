"""A conversion's work on quantised weights, and the settings that then describe them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .. import _dtypes, _files
from .._dtypes import DType
from .._files import conventions, gguf
from .._files.configs import KEY, Settings
from .._files.conventions import comfyui
from .._files.conventions.convention import Architecture, Role, Writer
from .._files.decoded import Decoded
from .._files.encoding import Encoder
from .._files.errors import quoted
from .._files.tensors import Contents, Tensor
from .._layout import Layout
from .._text import counted
from . import architecture, budget, choosing, encoding, fusing, llama_cpp, lora, mixtures, sizing
from .choosing import Choice
from .importance import Importance
from .options import Options, Steps


class Quantiser:
    """`config` is the model's, and empty for tensors that no loader is to run."""

    def __init__(
        self, contents: Contents, names: Collection[str], config: Settings, options: Options
    ) -> None:
        self.contents, self.config, self.options = contents, config, options
        self.tensors, self.notes = dict(contents.tensors), dict[str, str]()
        self.names = [name for name in names if name not in contents.extras]
        self.by_name = bool(options.only) or len(contents.tensors) == 1
        self.remarks: list[str] = []
        # The config's new entries: empty if nothing is quantised, and None if the old ones hold.
        self.settings: Settings | None = None
        self.file_type: int | None = None  # of a GGUF, if its types are those of a named mixture
        self.tradeoff: tuple[tuple[int, float], ...] = ()
        self.importance = None
        if options.imatrix or options.size is not None:
            self.importance = Importance(options.imatrix, contents, options.lossy)

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        return {n: t for n, t in self.contents.tensors.items() if n not in self.contents.extras}

    @cached_property
    def _probed(self) -> Architecture | None:
        return architecture.probed(self.config, self._weights)

    @cached_property
    def architecture(self) -> Architecture:
        if self._probed:
            return self._probed
        if self.options.encode and not self.by_name:
            architecture.check_is_certain(self.config)
        named = set(self.names if self.by_name else ())
        return architecture.assumed(self.config, self._weights, named)

    def run(self, encoder: Encoder, steps: Steps) -> Contents:
        options = self.options
        if options.merge_lora:
            self._merge(encoder, steps)
        if options.like:
            choices = self._alike(options.like)
        elif options.encode:
            choices = self._chosen(options.encode)
            if options.size is not None:
                choices = self._within(options.size, choices, steps)
        elif options.decode:
            choices = {name: Choice(None) for name in self.names if self._weights[name].encoded}
            if not choices:
                raise ValueError(
                    f"{str(options.source)!r} has no quantised weights; drop decode=True"
                )
        else:
            choices = {}
        self._apply(choices, encoder, steps)
        if options.encode and self.config:  # loaders know no other layout
            self.tensors |= {
                name: replace(tensor, layout=Layout("C", tensor.layout.shape))
                for name, tensor in self.tensors.items()
                if not (tensor.encoded or tensor.opaque)
            }
        if options.encode:
            sizes = [(t.encoded, t.layout.size) for t in self.tensors.values()]
            share = sum(size for encoded, size in sizes if encoded) / sum(size for _, size in sizes)
            self.remarks.append(f"{share:.0%} of the values are quantised.")
        self.remarks += self.importance.remarks() if self.importance else []
        metadata = dict(self.contents.metadata)
        if self.settings is not None:
            metadata = {k: v for k, v in metadata.items() if not k.startswith("quantize.imatrix.")}
            if options.imatrix and llama_cpp.is_model(self.contents):
                metadata["quantize.imatrix.file"] = options.imatrix.name
            metadata.pop(comfyui.METADATA, None)
        return replace(self.contents, tensors=self.tensors, metadata=metadata)

    def _merge(self, encoder: Encoder, steps: Steps) -> None:
        assert self.options.merge_lora
        adapter = lora.Adapter(self.options.merge_lora, self.tensors, self.config, self._probed)
        if left := adapter.targets.keys() - set(self.names):
            raise ValueError(
                f"the adapter changes {quoted(min(left))}, which is not chosen; choose it too"
            )
        keeps_schemes = not (self.options.encode or self.options.decode)
        merged = lora.merged(adapter, self.tensors, encoder if keeps_schemes else None, steps)
        if merged.kept_share is not None:
            if merged.kept_share < lora.LEAST_KEPT and not self.options.lossy:
                raise ValueError(
                    f"the adapter changes the weights by less than their steps, so rounding would "
                    f"keep only {merged.kept_share:.0%} of it; add decode=True for a float model, "
                    "or accept that with lossy=True"
                )
            self.remarks.append(f"Rounding kept {merged.kept_share:.0%} of the adapter's change.")
        self.tensors |= merged.tensors
        self.notes |= dict.fromkeys(merged.tensors, "merged")

    def _alike(self, path: Path) -> dict[str, Choice]:
        self._check_has_loader(self.options.encode)
        with _files.opened(path, False) as model:
            choices = choosing.alike(
                model, path, replace(self.contents, tensors=self.tensors), self.names
            )
            for name, choice in choices.items():
                if not choice.scheme:
                    self.tensors[name] = replace(
                        self.tensors[name], dtype=model.tensors[name].dtype
                    )
            if choices.keys() == model.tensors.keys() and any(c.scheme for c in choices.values()):
                self.file_type = model.metadata.get("general.file_type")
        return choices

    def _within(self, size: int, choices: dict[str, Choice], steps: Steps) -> dict[str, Choice]:
        options, usual = self.options, encoding.usual_dtype(self.tensors)
        is_gguf, chosen = options.destination.suffix == gguf.EXTENSION, set(self.names)

        def dtype_of(name: str) -> DType:
            """At least as wide as it will be."""
            tensor = self.tensors[name]
            before = usual if tensor.encoded and choices[name].scheme else tensor.dtype
            if options.dtype is None or name not in chosen or not _dtypes.is_floating(before):
                return before
            is_cast = not is_gguf or not llama_cpp.needs_as_it_is(name, tensor, True)
            return (
                options.dtype if is_cast else max(before, options.dtype, key=lambda t: t.itemsize)
            )

        assert self.importance
        contents = replace(self.contents, tensors=self.tensors)
        limit = sizing.Limit(size, is_gguf, options.lossy)
        chosen_schemes, point, curve = sizing.allocated(
            contents, choices, self.importance, limit, dtype_of, steps
        )
        self.tradeoff = point, *curve
        self.remarks += budget.summary(chosen_schemes)
        choices |= {n: choices[n]._replace(scheme=s, note="") for n, s in chosen_schemes.items()}
        is_new = any(self._changes(name, choice) for name, choice in choices.items())
        self.file_type = None if is_new else self.contents.metadata.get("general.file_type")
        return choices

    def _check_has_loader(self, scheme: Any) -> None:
        if self.config and not conventions.writer_of(scheme := mixtures.base_of(scheme)):
            is_ggml = scheme.startswith("gguf:")
            fix = "start from llama.cpp's GGUF of it" if is_ggml else "choose another scheme"
            if self.options.size is not None:
                raise ValueError(f"size= on a folder needs encode= {' or '.join(sizing.WIDTHS)}")
            raise ValueError(
                f"no loader of a model with a config.json reads {scheme}; {fix}, or "
                f"{architecture.TENSORS_ALONE}"
            )

    def _chosen(self, scheme: str) -> dict[str, Choice]:
        self._check_has_loader(scheme)
        if mixture := mixtures.mixture_of(scheme):
            contents = replace(self.contents, tensors=self.tensors)
            has_importance = bool(self.options.imatrix)
            by_name = self.by_name and self.options.size is None
            choices = choosing.for_ggml(mixture, contents, self.names, by_name, has_importance)
            if llama_cpp.is_model(contents) and not (self.by_name or self.options.skip):
                self.file_type = mixture.file_type
        else:
            choices = choosing.for_layers(
                scheme, self.tensors, self.names, self.architecture, self.by_name, bool(self.config)
            )
        if not any(choice.scheme for choice in choices.values()):
            name = max(choices, key=self._weight_of_reason, default="")
            reason = choices[name].note if name else "there is none"
            usual = mixtures.base_of(scheme)
            raise ValueError(
                f"{usual} fits no tensor, such as {quoted(name)}: {reason}{self._hint()}"
            )
        return choices

    def _weight_of_reason(self, name: str) -> tuple[bool, bool, int]:
        """How much it says that this tensor stays."""
        role = self.architecture.roles[name] if self.config else Role("other", name)
        could_fit = role.kind in ("linear", "conv1d") and not role.stays
        return could_fit, role.is_in_block, self.tensors[name].layout.size

    def _hint(self) -> str:
        """Of all loaders, bitsandbytes' asks the least of a layer."""
        if not self.config or "bitsandbytes" in self.architecture.unloadable:
            return ""
        choices = choosing.for_layers(
            "bnb:nf4", self.tensors, self.names, self.architecture, self.by_name, True
        )
        return "; bnb:nf4 fits this model" if any(c.scheme for c in choices.values()) else ""

    def _apply(self, choices: dict[str, Choice], encoder: Encoder, steps: Steps) -> None:
        changes = {name: c for name, c in choices.items() if self._changes(name, c)}
        for name, (scheme, note, _) in choices.items():
            if name not in changes:
                self.notes.setdefault(name, f"kept: {'already in that scheme' if scheme else note}")
            elif scheme is None:
                self.tensors[name] = replace(self.tensors[name], encoded=False)
                self.notes.setdefault(name, note and f"decoded: {note}")
        if not changes:
            return
        # The config is made afresh, so the weights that stay take the names that go with it.
        staying = {
            name: Choice(tensor.weight.scheme, "", tensor.is_transposed)
            for name, tensor in self.tensors.items()
            if tensor.weight
            and name not in changes
            and not tensor.weight.scheme.startswith("gguf:")
        }
        work = {name: choice for name, choice in (staying | changes).items() if choice.scheme}
        writer = self._writer(work)
        if self.config and not any(str(c.scheme).startswith("mlx") for c in work.values()):
            fusing.check_all_or_none(changes, work, self.tensors)
        lossy, for_loaders = self.options.lossy, bool(self.config)
        results = encoding.encoded(
            self.tensors, work, encoder, lossy, self.options.dtype, for_loaders, self.importance
        )
        done: dict[str, Tensor] = {}
        with steps("Encoding", sum(self.tensors[name].layout.size for name in work)) as advance:
            for name, tensor, note in results:
                if not done and writer and len({choice.scheme for choice in work.values()}) == 1:
                    self._described(writer, dict.fromkeys(work, tensor))  # to refuse at once
                done[name] = tensor
                if name in changes:
                    self.notes[name] = "; ".join(filter(None, [self.notes.get(name), note]))
                advance(tensor.layout.size)
        self.tensors |= done
        self.settings = self._described(writer, done) if writer else {}
        self._replace_extras(work)
        self._drop_idle_biases()

    def _changes(self, name: str, choice: Choice) -> bool:
        """From what the input's config says, which a merge may already have outdated."""
        tensor = self.tensors[name]
        if not tensor.weight or not choice.scheme:
            return self._weights[name].encoded or choice.scheme is not None
        return not choosing.is_already(tensor.weight, choice.scheme)

    def _writer(self, work: Mapping[str, Choice]) -> Writer | None:
        schemes = sorted({str(choice.scheme) for choice in work.values()})
        writers = [conventions.writer_of(scheme) for scheme in schemes]
        if writers and all(writer is writers[0] for writer in writers) and writers[0]:
            return writers[0]
        is_comfyuis = comfyui.is_marked(self.contents)
        if schemes and (self.config or is_comfyuis):
            raise ValueError(
                f"no config would tell a loader of {' with '.join(schemes)}; convert all of the "
                f"quantised weights alike, or {architecture.TENSORS_ALONE}"
            )
        return None

    def _described(self, writer: Writer, tensors: Mapping[str, Tensor]) -> Settings:
        weights: dict[str, Decoded] = {name: t.weight for name, t in tensors.items() if t.weight}
        try:
            stack = next((n for n, w in weights.items() if len(w.shape) > 2), None)
            if self.config and stack:
                raise ValueError(
                    f"no config that ndlayout writes describes a stack such as {quoted(stack)}; "
                    "decode all of the quantised weights"
                )
            settings = writer.describe(weights, self.architecture)
            if self.config and not any(w.scheme.startswith("mlx") for w in weights.values()):
                fusing.check_alike(weights)
            method = settings[KEY].get("quant_method")
            if reason := self.architecture.unloadable.get(method):
                raise ValueError(
                    f"transformers cannot load this model as {method}: {reason}; choose another "
                    "tool's scheme"
                )
            return settings
        except ValueError:
            if self.config:
                raise
            return {}  # the file's own metadata says how to read it

    def _drop_idle_biases(self) -> None:
        """AutoGPTQ gave a bias of zeros to each layer that had none."""
        packed = (
            n for n, t in self.contents.tensors.items() if t.weight and "qweight" in t.weight.parts
        )
        biases = self.tensors.keys() & {f"{name.removesuffix('weight')}bias" for name in packed}
        if zeros := {name for name in biases if not np.asarray(self.tensors[name].fetch()).any()}:
            with suppress(ValueError):  # they are harmless in a model that cannot be asked
                for name in zeros.intersection(self.architecture.unexpected):
                    del self.tensors[name]

    def _replace_extras(self, work: Mapping[str, Choice]) -> None:
        for name in self.contents.extras:
            self.tensors.pop(name, None)
        if count := len(self.contents.extras):
            self.remarks.append(
                f"Folded in or dropped {counted(count, 'scale')} of activations, or markers."
            )
        if any(str(choice.scheme).startswith("awq") for choice in work.values()) and self.config:
            for name, size in self.architecture.activation_scales.items():
                self.tensors[name] = Tensor.of(np.ones(size, np.float16))
