"""Hashes of Python files that ignore comments, docstrings and layout."""

import ast
import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any


def hashes_by_name(files: Collection[Path]) -> dict[str, str]:
    """The names start at the folder that holds all the files, so that moving it changes nothing."""
    root = os.path.commonpath([file.parent for file in files])
    return {file.relative_to(root).as_posix(): code_hash(file) for file in sorted(files)}


def code_hash(file: Path) -> str:
    return _hash_of(file.read_bytes())


@cache
def _hash_of(content: bytes) -> str:
    with suppress(SyntaxError, ValueError, RecursionError):  # a compiled extension, say
        content = ascii(_without_docstrings(ast.parse(content))).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def _without_docstrings(node: Any) -> Any:
    """The syntax tree as lists. Empty fields are left out, since new Pythons add some."""
    if isinstance(node, list):
        return [_without_docstrings(item) for item in node if not _is_bare_constant(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
    return [type(node).__name__, *((name, _without_docstrings(value)) for name, value in fields)]


def _is_bare_constant(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
