"""What the user sees. A path, a command or an interval is never broken, so it can be copied."""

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
from rich.progress import Progress
from rich.table import Table

NARROWEST_NAMES = 14


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Work on in silence after `| head` has ended."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# Paths and column names are the user's text, not markup. A notebook would space out HTML lines.
console = _Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


def say(text: str = "", style: str | None = None) -> None:
    say_unwrapped(wrapped(text), style)


def say_unwrapped(text: str, style: str | None = None) -> None:
    console.print(text, style=style, soft_wrap=True)


def wrapped(text: str) -> str:
    """Break lines at spaces outside intervals. rich would also split a long path."""
    text = re.sub(r"(\[[-+]\S+,) ", "\\1\0", text)
    wrapper = textwrap.TextWrapper(console.width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.split("\n"))).replace("\0", " ")


def show_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        say(note if len(note) < 400 else f"{note[:240]}... (a run's train.log has it all)")


def progress_bar() -> Progress:
    hidden = console.quiet or not console.is_terminal
    return Progress(console=console, disable=hidden, transient=True, speed_estimate_period=120)


def fits_screen(header: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    return _table_width([header, *rows]) <= console.width


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table in which only the names wrap. Rather than cut a number, it passes the edge."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    narrowest = NARROWEST_NAMES + _table_width([row[1:] for row in (header, *rows)])
    table.width = narrowest if narrowest > console.width else None
    table.add_column(header[0], overflow="fold")
    for name in header[1:]:
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    console.print("", table, "", crop=False)


def _table_width(rows: Sequence[Sequence[str]]) -> int:
    return len("  ".join(max(column, key=len) for column in zip(*rows, strict=True)))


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
    say_unwrapped(f"TensorBoard: {shlex.join([tensorboard, '--logdir', short(logs)])}")


def say_progress(title: str, pending: int, total: int) -> None:
    runs = "1 run" if pending == 1 else f"{pending} runs"
    say(f"{title}: {runs} to train, {total - pending} already done.")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
