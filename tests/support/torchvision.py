"""Makes torchvision importable in the environment of the runtimes, before transformers looks."""

import sys
import types


def enable():
    """Only its Python is needed. Its compiled operators suit one build of PyTorch."""
    sys.path.append(sys.prefix + "/timm")
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("absent")
