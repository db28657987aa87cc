"""What the user sees: rich on a terminal, plain lines when piped."""

import os
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table

NARROWEST_NAMES = 12
COLUMN_GAP = 2

# Paths and column names are the user's text, not markup.
console = Console(markup=False, highlight=False, emoji=False)
if not console.is_terminal and "COLUMNS" not in os.environ:
    console.width = 80  # rich would take the width of a terminal that the pipe does not lead to


def say(text: str = "", style: str | None = None) -> None:
    say_unwrapped(wrapped(text), style)


def say_unwrapped(text: str, style: str | None = None) -> None:
    """For a path or a command, which must survive being copied."""
    console.print(text, style=style, soft_wrap=True)


def wrapped(text: str) -> str:
    """Broken only at spaces, so that a path or a key stays whole. So does an interval."""
    text = re.sub(r"(\[[-+]\S+,) ", "\\1\0", text)
    wrapper = textwrap.TextWrapper(console.width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.split("\n"))).replace("\0", " ")


def wrapped_command(command: str) -> str:
    """Indented, and continued with backslashes where it is too long for a line."""
    first, *words = map(shlex.quote, shlex.split(command))
    lines = [f"  {first}"]
    for word in words:
        if len(f"{lines[-1]} {word} \\") <= console.width:
            lines[-1] += f" {word}"
        else:
            lines.append(f"    {word}")
    return " \\\n".join(lines)


def show_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        say(note if len(note) < 400 else f"{note[:240]}... (a run's train.log has it all)")


def progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        disable=console.quiet or not console.is_terminal,
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=120,
    )


def fits_screen(header: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether the table can be shown without wrapping a name."""
    return sum(_column_widths(header, rows)) - COLUMN_GAP <= console.width


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Only the names in the first column wrap. Columns that do not fit go into a further table."""
    rows = list(rows)
    name_width, *widths = _column_widths(header, rows)
    room = console.width + COLUMN_GAP - min(name_width, NARROWEST_NAMES + COLUMN_GAP)
    parts: list[list[int]] = [[]]
    for index, width in enumerate(widths):
        if parts[-1] and width + sum(widths[other] for other in parts[-1]) > room:
            parts.append([])
        parts[-1].append(index)
    for part in parts:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        table.add_column(header[0], overflow="fold")
        for index in part:
            table.add_column(header[index + 1], justify="right", overflow="fold", no_wrap=True)
        for name, *cells in rows:
            table.add_row(name, *(cells[index] for index in part))
        console.print()
        console.print(table)
    console.print()


def _column_widths(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) + COLUMN_GAP for column in zip(header, *rows, strict=True)]


def short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def show_location(folder: Path) -> None:
    say_unwrapped(f"Results:     {short(folder)}")
    show_tensorboard(folder)


def show_tensorboard(logs: Path) -> None:
    # scripts/run.sh activates nothing, so the environment's tensorboard may not be on the PATH.
    beside = Path(sys.executable).with_name("tensorboard")
    on_path = shutil.which("tensorboard") == str(beside) or not beside.exists()
    tensorboard = "tensorboard" if on_path else short(beside)
    command = shlex.join([tensorboard, "--logdir", short(logs)])
    line = f"TensorBoard: {command}"
    fits_a_line = len(line) <= console.width
    say_unwrapped(line if fits_a_line else f"TensorBoard:\n{wrapped_command(command)}")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
