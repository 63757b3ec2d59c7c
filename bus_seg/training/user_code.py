"""Digests of the user's source files behind a `_target_`, so that a code change makes a new run."""

import ast
import inspect
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from bus_seg.storage.digests import compute_digest, compute_file_digest
from bus_seg.utils.specs import import_target

LIBRARY_DIRECTORIES = (
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    Path(__file__).parents[1],
)


def find_user_source_files(target: str) -> list[Path]:
    """Return the file that defines `target` and the files that it imports, without installed libraries."""
    if target.startswith("bus_seg."):
        return []
    pending = [inspect.getmodule(import_target(target))]
    files: dict[str, Path] = {}
    while pending:
        module = pending.pop()
        if module and module.__name__ not in files and (file := _get_user_source_file(module)):
            files[module.__name__] = file
            for value in vars(module).values():
                pending.append(
                    value if isinstance(value, ModuleType) else sys.modules.get(str(getattr(value, "__module__", "")))
                )
    return [files[name] for name in sorted(files)]


def compute_code_digest(path: Path) -> str:
    """Return a digest of a module's code that ignores comments, docstrings and formatting."""
    if path.suffix != ".py":  # a compiled extension
        return compute_file_digest(path)
    tree = _DocstringRemover().visit(ast.parse(path.read_bytes()))
    # Unlike `ast.dump`, source text does not change when a Python release adds a field to a node.
    return compute_digest(ast.unparse(tree))


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        """Remove `pass` too, which a docstring can replace as the body of a class or function."""


def _get_user_source_file(module: ModuleType) -> Path | None:
    file = Path(getattr(module, "__file__", None) or "")
    is_installed = "site-packages" in file.parts or any(map(file.is_relative_to, LIBRARY_DIRECTORIES))
    return file if file.is_file() and not is_installed else None
