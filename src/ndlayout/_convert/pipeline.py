"""The steps of a conversion, in one transaction: check, read, change, draft, publish."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import ModuleType

from .. import _dtypes, _files
from .._dtypes import DType
from .._files import folder, gguf, npy, npz, raw, safetensors, sharded
from .._files.configs import Configs, Settings, unquantised
from .._files.encoding import Encoder
from .._files.errors import naming_file, quoted
from .._files.journal import Request
from .._files.selection import chosen_weights
from .._files.streaming import Streamer
from .._files.tensors import Contents, Tensor
from .._files.transaction import Transaction, finish
from .._layout import Layout
from .._layout.layout import layout_name
from .._text import counted
from ..weights._schemes import parse, split
from . import casting, config, folders, llama_cpp, lora, mixtures, sizing, stacking
from .options import Options, Steps
from .quantising import Quantiser
from .report import Change, Conversion


def run(options: Options, request: Callable[[Path], Request], steps: Steps) -> Conversion:
    """`request` is told the folder that is written to."""
    destination = options.destination
    if not destination.is_dir() and not _files.is_writable_format(destination):
        options.source.stat()  # or a missing folder would be blamed on OUT's extension
    to_folder = options.source.is_dir() and not _files.is_writable_format(destination)
    if not to_folder and destination.is_dir():
        raise ValueError(
            f"{str(destination)!r} is a folder; name a file in it, or convert a whole folder"
        )
    kind = safetensors if to_folder else _files.output_format(destination)
    options = _with_scheme(options)
    _check_options(options, kind)
    home = destination if to_folder else destination.parent
    with ExitStack() as stack:
        transaction = stack.enter_context(Transaction(home, request(home), create=to_folder))
        if transaction.resumed:
            return Conversion(remarks=(f"Finished the interrupted writing of {destination}.",))
        finish(destination)
        return _Conversion(options, kind, to_folder, transaction, stack, steps).run()


class _Conversion:
    def __init__(
        self,
        options: Options,
        kind: ModuleType,
        to_folder: bool,
        transaction: Transaction,
        stack: ExitStack,
        steps: Steps,
    ) -> None:
        self.options, self.kind, self.to_folder = options, kind, to_folder
        self.transaction, self.stack, self.steps = transaction, stack, steps
        is_folder = options.source.is_dir()
        self.source = folders.weights_in(options.source) if is_folder else options.source
        destination = options.destination
        self.in_place = (
            destination.samefile(options.source)
            if to_folder
            else folder.overlap(self.source, destination)
        )
        has_config = to_folder or self.in_place or not options.extract
        self.is_for_loaders = kind in (safetensors, sharded) and has_config
        self.notes: dict[str, str] = {}
        self.remarks: list[str] = []
        self.file_type: int | None = None
        self.tradeoff: tuple[tuple[int, float], ...] = ()
        self.settings: Settings | None = None  # see `Quantiser.settings`

    @cached_property
    def configs(self) -> Configs:
        return Configs(self.source)

    def run(self) -> Conversion:
        options = self.options
        if not self.to_folder:
            _check_not_a_shard(options.destination)
        elif options.layout and options.layout != "C" and "architectures" in self.configs.model:
            raise ValueError(
                f"a model's loaders take only C order, not {quoted(options.layout)}; name a "
                ".safetensors or .safetensors.index.json file as OUT, for the tensors alone"
            )
        whole = self.stack.enter_context(self._opened())
        names = chosen_weights(whole, options.only, options.skip)
        self.transaction.depends_on(sharded.files_of(self.source))
        if self.kind is gguf and not options.extract:
            folder.check_fit_for_gguf(self.source, whole.metadata)
        before = whole
        if options.extract or self.kind in (npy, raw):
            before = replace(whole, tensors={name: whole.tensors[name] for name in names})
        if self.in_place and not options.lossy:
            self._check_nothing_dropped(whole, len(before.tensors))
        after = self._cast(self._quantised(before, names), names)
        if self.kind is gguf and (options.changes_weights or options.dtype is not None):
            after = llama_cpp.with_file_type(after, self.file_type)
        destination = self._write(self._for_new_config(after))
        return self._report(whole, before, after, destination)

    @contextmanager
    def _opened(self) -> Iterator[Contents]:
        """With each quantised weight as one tensor. A plain copy can do without knowing them."""
        options = self.options

        def opened(weights: bool | str) -> Contents:
            def choose(contents: Contents) -> list[str]:
                return chosen_weights(contents, options.only, options.skip)

            return stack.enter_context(
                _files.opened(
                    self.source, False, *options.description, choose=choose, weights=weights
                )
            )

        with ExitStack() as stack:
            sees_weights = options.description.is_empty and not options.stored
            try:
                contents = opened(sees_weights and (options.convention or True))
            except (ValueError, TypeError) as error:
                if not getattr(error, "is_of_weights", False):
                    raise
                if not options.only_copies or options.convention:
                    fix = ". stored=True takes the tensors as they are stored"
                    raise type(error)(f"{error}{'' if options.changes_weights else fix}") from None
                contents = opened(False)
            yield contents

    def _quantised(self, contents: Contents, names: list[str]) -> Contents:
        options = self.options
        if not options.changes_weights:
            return contents
        self.transaction.depends_on([path for path in (options.imatrix, options.like) if path])
        if options.merge_lora:
            self.transaction.depends_on(lora.files_of(options.merge_lora))
        with naming_file(options.destination):
            scratch = self.stack.enter_context(Streamer(self.transaction.folder).scratch())
        model = self.configs.model
        quantiser = Quantiser(
            contents,
            names,
            unquantised(model) if self.is_for_loaders else {},
            options._replace(source=self.source),
        )
        contents = quantiser.run(Encoder(scratch), self.steps)
        dropped = sorted(quantiser.contents.extras.keys() - contents.tensors.keys())
        stays_quantised = any(tensor.encoded for tensor in contents.tensors.values())
        if dropped and stays_quantised and self.in_place and not options.lossy:
            raise ValueError(
                f"OUT is IN, which would lose calibrated scales such as {quoted(dropped[0])}; name "
                "a new OUT, or accept that with lossy=True"
            )
        self.notes, self.settings = quantiser.notes, quantiser.settings
        self.file_type, self.tradeoff = quantiser.file_type, quantiser.tradeoff
        self.remarks += quantiser.remarks
        return contents

    def _cast(self, contents: Contents, names: list[str]) -> Contents:
        options, dtype = self.options, self.options.dtype
        chosen = {
            n: contents.tensors[n]
            for n in names
            if n in contents.tensors and n not in contents.extras
        }
        if options.scale:
            chosen, dtype = casting.scaled(chosen, options.scale, dtype)
        in_model = llama_cpp.is_model(contents) and not options.only

        def keeps_dtype(name: str, tensor: Tensor) -> str:
            return llama_cpp.needs_as_it_is(name, tensor, in_model) if self.kind is gguf else ""

        converted, notes = casting.converted(chosen, options.layout, dtype, keeps_dtype)
        encoded = {name for name, tensor in chosen.items() if tensor.encoded}
        earlier = {name: note for name, note in self.notes.items() if note or name in encoded}
        of_extras = dict.fromkeys(contents.extras, "copied: it serves a quantised weight")
        self.notes = of_extras | notes | earlier
        stored = _for_numpy if self.kind in (npy, npz) else Tensor.storable
        tensors = {name: stored(tensor) for name, tensor in (contents.tensors | converted).items()}
        return replace(contents, tensors=tensors)

    def _for_new_config(self, contents: Contents) -> Contents:
        options = self.options
        if self.settings is None or not self.is_for_loaders or options.layout or options.scale:
            return contents
        return stacking.with_stacked_experts(contents, self.configs.model)

    def _write(self, contents: Contents) -> Path:
        options = self.options
        destination, shard_size = options.destination, options.shard_size
        tensors = contents.tensors.values()
        if self.to_folder:
            nbytes = sum(tensor.nbytes for tensor in tensors)
            destination = folders.weights_for(destination, self.source, nbytes, shard_size)
            shard_size = shard_size if _files.format_of(destination) is sharded else None
            folders.remove_earlier_weights(self.transaction, destination, self.source)
        total = sum(p.layout.size for t in tensors for p in t.parts().values() or [t])
        with self.steps("Converting", total) as advance:
            _files.write(
                destination,
                contents,
                shard_size=shard_size,
                progress=advance,
                lossy=options.lossy,
                transaction=self.transaction,
            )
        written = sum(map(self.transaction.drafted_bytes, (gguf.EXTENSION, safetensors.EXTENSION)))
        if options.size is not None and written > options.size:
            raise ValueError(
                f"size={options.size:,} was missed by {counted(written - options.size, 'byte')}, "
                "which headers take; ask for that much less"
            )
        if self.to_folder:
            self._write_side_files(destination)
        elif self.is_for_loaders and (options.encode or options.decode):
            path = config.beside_file(
                self.transaction, self.source, destination, self.settings, self._model_dtype()
            )
            if path and path.name == folder.CONFIG:
                self.remarks.append(f"Wrote {path}.")
            elif path:
                note = f"{folder.CONFIG} there is another's, so use this as OUT's"
                self.remarks.append(f"Wrote {path}: {note}.")
        return destination

    def _model_dtype(self) -> DType | None:
        """What the config is to say. A cast of only some tensors leaves that open."""
        options, model = self.options, self.configs.model
        dtype = None if options.only or options.skip else options.dtype
        is_changed = dtype is not None or self.settings is not None
        new = config.updated(model, self.settings, dtype)
        if not (is_changed and "architectures" in model and config.needs_bfloat16(new)):
            return dtype
        if (new.get("dtype") or new.get("torch_dtype")) != "bfloat16":
            self.remarks.append(
                "The config's dtype is bfloat16, since transformers runs this scheme in no other."
            )
        return _dtypes.resolve("bfloat16")

    def _write_side_files(self, destination: Path) -> None:
        old, is_requantised = self.configs, self.settings is not None
        rewritten = [folder.private_config(self.source).name]
        new = config.updated(old.model, self.settings, self._model_dtype())
        if new != old.model or is_requantised or old.path.name != folder.CONFIG:
            rewritten += [folder.CONFIG, *(folders.DESCRIPTIONS if is_requantised else ())]
            if new:
                config.write(
                    self.transaction, destination.with_name(folder.CONFIG), new, is_requantised
                )
        self.transaction.remove(folder.private_config(destination))
        if self.in_place:
            return
        for name in folder.CONFIG, *folders.DESCRIPTIONS:  # of a model that was there before
            self.transaction.remove(destination.with_name(name))
        copied, left = folders.copy_side_files(
            self.transaction, self.source, destination.parent, rewritten
        )
        if copied:
            self.remarks.append(f"Copied {counted(copied, 'other file')}.")
        if left:
            more = f" and {len(left) - 3} more" if left[3:] else ""
            self.remarks.append(
                f"Left out other copies of the weights: {', '.join(left[:3])}{more}."
            )

    def _check_nothing_dropped(self, contents: Contents, remaining: int) -> None:
        dropped = ""
        if remaining < len(contents.tensors):
            dropped = counted(len(contents.tensors) - remaining, "tensor")
        elif self.options.description.offset is not None:
            (tensor,) = contents.tensors.values()
            if (rest := self.source.stat().st_size - tensor.nbytes) > 0:
                dropped = counted(rest, "byte")
        if dropped:
            raise ValueError(
                f"OUT is IN, which would lose {dropped}; name a new OUT, or accept that with "
                "lossy=True"
            )

    def _report(
        self, whole: Contents, before: Contents, after: Contents, destination: Path
    ) -> Conversion:
        changes = {
            name: Change(
                _label(before.tensors[name]), _label(tensor), self.notes.get(name, "not chosen")
            )
            for name, tensor in after.tensors.items()
            if name in before.tensors
        }
        changed = sum(
            old != new or note.startswith("merged") for old, new, note in changes.values()
        )
        summary = f"{changed} converted, {len(changes) - changed} passed through unchanged"
        if left_out := len(whole.tensors) - len(before.tensors):
            summary += f", {left_out} left out"
        if self.kind in (npy, raw):
            (tensor,) = after.tensors.values()
            summary = f"shape {tensor.layout.shape}, stored as {tensor.stored_shape}"
        size = counted(sum(tensor.nbytes for tensor in after.tensors.values()), "byte")
        return Conversion(
            changes,
            (f"Wrote {size} of tensors to {destination}: {summary}.", *self.remarks),
            self.tradeoff,
        )


def _with_scheme(options: Options) -> Options:
    """`like` and `size` choose the types. Any weight that they can encode fits GGUF's widest."""
    encode, size, like = options.encode, options.size, options.like
    if like and (encode or size is not None):
        raise ValueError("like= gives each tensor's type; drop encode= and size=")
    if options.decode and (like or size is not None):
        raise ValueError("like= and size= encode the weights; drop decode=True")
    if like and _files.format_of(like) is not gguf:
        raise ValueError(f"like= takes a .gguf file, not {str(like)!r}; use encode=")
    if like or (size is not None and (encode or "gguf").lower() == "gguf"):
        return options._replace(encode="gguf:Q8_0")
    if encode and size is not None:
        family, named = ("gguf", {}) if mixtures.mixture_of(encode) else split(encode)
        if family not in sizing.WIDTHS or "bits" in named:
            raise ValueError(
                f"size= chooses each weight's type or bits, so encode= cannot be {encode!r}; leave "
                f"it out for GGUF, or name {' or '.join(sizing.WIDTHS)}"
            )
    if options.imatrix and not encode:
        raise ValueError("imatrix= guides encoding; add encode=, size= or like=")
    return options


def _check_options(options: Options, kind: ModuleType) -> None:
    if options.stored and (options.changes_weights or options.convention):
        raise ValueError(
            "stored=True sees no weights, so it cannot encode, decode or merge; drop it"
        )
    if not options.encode:
        return
    scheme = mixtures.base_of(options.encode)
    if options.imatrix and not parse(scheme)[1].weighs:
        raise ValueError(f"{scheme} has no search that importance could guide; drop imatrix=")
    if options.decode or options.scale or options.layout:
        raise ValueError(
            "--encode chooses the layout and the scales; drop --decode, --to and --scale"
        )
    if kind in (npy, npz, raw) or (kind is gguf and not scheme.startswith("gguf:")):
        holders = ".gguf or .safetensors" if scheme.startswith("gguf:") else ".safetensors"
        raise ValueError(f"OUT cannot hold {scheme}; write {holders}")


def _check_not_a_shard(destination: Path) -> None:
    if destination.exists() and (index := folder.index_of(destination)):
        raise ValueError(
            f"{str(destination)!r} is a shard of {str(index)!r}, which would no longer describe "
            "it; convert the index, with --only for some tensors, or name another OUT"
        )


def _for_numpy(tensor: Tensor) -> Tensor:
    layout = tensor.layout if tensor.physical else Layout("C", tensor.layout.shape)
    return replace(tensor, layout=layout, bytewise=True)


def _label(tensor: Tensor) -> str:
    if tensor.opaque:
        return tensor.opaque.dtype
    if tensor.weight:
        return tensor.weight.scheme
    return f"{tensor.dtype} {layout_name(tensor.layout)}"
