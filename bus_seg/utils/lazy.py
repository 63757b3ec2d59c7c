"""Package exports that are imported on first use, so that lightweight commands never import torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def make_lazy_getattr(package: str, **modules: str) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` for `package`. Each keyword maps an exported name to its submodule."""

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return load
