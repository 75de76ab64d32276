"""How far a quantised GGUF's predictions are from the model's own, as llama.cpp measures it."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from .runtimes import llama

# Importance is collected on one kind of text, and tested on another.
LEGAL = Path(sysconfig.get_path("stdlib"), "LICENSE.txt")
TECHNICAL = "\n".join(topics[name] for name in ("execmodel", "types", "specialnames"))


class Reference:
    """Of a GGUF of floats. A chunk has 512 tokens, of which half are tested."""

    def __init__(self, model, folder, chunks):
        self.model, self.imatrix, self._logits = model, folder / "imatrix.gguf", folder / "logits"
        llama("llama-imatrix", "-m", model, "-f", LEGAL, "-o", self.imatrix, "--no-ppl")
        (text := folder / "text").write_text(TECHNICAL, "utf-8")
        options = "--chunks", chunks, "--kl-divergence-base", self._logits
        llama("llama-perplexity", "-m", model, "-f", text, *options)

    def divergence(self, path):
        options = "--kl-divergence-base", self._logits, "--kl-divergence"
        output = llama("llama-perplexity", "-m", path, *options)
        return float(re.search(r"Mean +KLD: +([\d.]+)", output)[1])

    def quantize(self, path, mixture, weighted):
        """With llama-quantize."""
        options = ("--imatrix", self.imatrix) if weighted else ()
        llama("llama-quantize", *options, self.model, path, mixture)
        return path
