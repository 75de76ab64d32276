"""usage: python -m fuzz TARGET [libFuzzer's options, or files to replay]"""

import importlib
import sys
import warnings
from pathlib import Path

import atheris


def main(name, *arguments):
    with atheris.instrument_imports(include=["ndlayout"]):
        target = importlib.import_module(f"fuzz.{name}")
        for seed in target.SEEDS:  # loads what is imported on first use
            target.check(seed)

    folder = Path(__file__).parents[1] / "build" / "fuzz" / name
    corpus, words = folder / "corpus", folder / "words"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    words.write_text("".join(f'"{word}"\n' for word in escaped))

    options = [f"-dict={words}", f"-artifact_prefix={folder}/", "-max_len=2048", "-timeout=5"]
    options += ["-rss_limit_mb=1024", "-verbosity=0", "-print_final_stats=1", *arguments]
    if all(argument.startswith("-") for argument in arguments):
        options.append(str(corpus))
    warnings.simplefilter("error")
    atheris.Setup([sys.argv[0], *options], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
