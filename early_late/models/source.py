"""A hash of the code behind a user's model, so that an edit never reuses old results."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

from early_late.models.build import find_target


def source_hash(target: str) -> str | None:
    """Covers the target's file and all that it imports from the same folder tree."""
    if target.startswith("early_late."):
        return None  # our own code is covered by the arithmetic version
    find_target(target)
    name = target.rpartition(".")[0]
    file = Path(sys.modules[name].__file__ or "")
    root = file.parents[name.count(".") + (file.name == "__init__.py")]
    installed = "site-packages" in file.parts  # following its imports would read all of torch
    seen, queue = {file}, [] if installed else [file]
    while queue:
        for imported in _imported_files(queue.pop(), root):
            if imported not in seen:
                seen.add(imported)
                queue.append(imported)
    # Reading as text evens out line ends between machines.
    texts = [path.read_text(encoding="latin-1") for path in sorted(seen)]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            bases, names = [root], [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            bases = [file.parents[node.level - 1] if node.level else root]
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        if bases == [root]:
            bases.append(Path.cwd())
        for base in bases:
            for name in names:
                path = base
                for part in name.split("."):
                    path /= part
                    candidates = (path.with_name(f"{part}.py"), path / "__init__.py")
                    if not name.startswith("early_late"):
                        yield from filter(Path.is_file, candidates)
