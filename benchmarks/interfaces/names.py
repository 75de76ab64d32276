"""What is public, and why some of it has no case."""

import importlib
import inspect
import pkgutil

import ndlayout as nl
from ndlayout._cli import main
from tests.test_public_api import RESULTS, is_ours, members

REASONS = {
    "It needs a GPU: see benchmarks.gpu.": "cuda.empty_cache cuda.stream cuda.synchronize",
    "It needs transformers: see the suites processors and products.": """
        image.Preprocessor.for_transformers torch.from_pretrained""",
    "It sets up the process, once.": """
        configure set_num_threads ffi.load onednn.set_library""",
    "Users get it from another call.": """
        Array ffi.Function ffi.Library image.Placements onednn.MemoryDesc weights.Conversion
        weights.Encoded""",
    "It reads a setting, or a fact that its object holds.": """
        get_num_threads ffi.include_dir onednn.version Array.base Array.layout Layout.itemsize
        Layout.span image.Frame.matrix image.Frame.pixel image.Frame.planes image.Frame.range
        image.Frame.size image.Placement.matrix image.Placement.offset image.Placement.scale
        image.Placement.size image.Preprocessor.settings onednn.MemoryDesc.address
        onednn.MemoryDesc.nbytes torch.Embedding.encoded torch.Embedding.extra_repr
        torch.Embedding.scheme torch.Linear.encoded torch.Linear.extra_repr torch.Linear.scheme
        weights.Encoded.bits_per_value weights.Encoded.device weights.Encoded.nbytes
        weights.Encoded.ndim weights.Encoded.scheme weights.Encoded.shape weights.Encoded.size
        weights.Encoded.tensors""",
    "It sums up or words a report, whose making is timed.": """
        Comparison.equal Comparison.lines Comparison.max_error Comparison.size Comparison.to_dict
        Comparison.where Comparisons.equal Comparisons.first_failure Comparisons.incomparable
        Comparisons.largest_drop Comparisons.lines Comparisons.passed Comparisons.tensors
        Comparisons.to_dict Comparisons.unpaired Guess.findings Guess.format Guess.to_dict
        Guesses.ties Guesses.to_dict Mismatch.to_dict""",
}
EXCUSED = {name for text in REASONS.values() for name in text.split()}


def _methods(title, kind):
    """And properties and the call, but no operators, nor fields, which are only data."""
    for name in dir(kind) if kind is nl.Array else members(kind):
        member = inspect.getattr_static(kind, name, None)
        is_field = name in inspect.get_annotations(kind) and kind is not nl.Array
        if hasattr(member, "__get__") and not is_field and (name[0] != "_" or name == "__call__"):
            yield f"{title}.{name}"


def in_python():
    """Functions, classes and their methods, in every module. Dtypes and errors do no work."""
    public = [module.name for module in pkgutil.iter_modules(nl.__path__) if module.name[0] != "_"]
    modules = {"": nl} | {
        f"{name}.": importlib.import_module(f"ndlayout.{name}") for name in public
    }
    for prefix, module in modules.items():
        for name in module.__all__:
            if not inspect.isclass(value := getattr(module, name)):
                if callable(value):
                    yield prefix + name
            elif is_ours(value) and not issubclass(value, Exception):
                yield prefix + name
                yield from _methods(prefix + name, value)


def public():
    yield from in_python()
    for title, example in RESULTS.items():
        yield from _methods(title, type(example()))
    yield from (f"ndlayout {name}" for name in main.list_commands(None))


def timed(cases):
    return {case.name.partition(",")[0] for case in cases}


def forgotten(cases):
    """The public names that have neither a case nor a reason."""
    return sorted({*public()} - timed(cases) - EXCUSED)
