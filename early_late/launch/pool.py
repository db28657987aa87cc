"""The process that runs Hydra's launcher for a command. worker.py is its program.

It can start before torch is imported here, and then loads its modules while the command plans.
"""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_process: subprocess.Popen | None = None


def start(*preloads: str) -> subprocess.Popen:
    """The running process, or a new one that loads these modules and functions while it waits."""
    global _process
    if _process is None or _process.poll() is not None:
        program = "import sys; from early_late.launch.worker import main; main(sys.argv[1:])"
        _process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, *preloads],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return _process


def submit(folder: Path, work: str, fork: bool) -> subprocess.Popen:
    """Launch the multirun in this folder. With `fork`, its workers are copies of that process.

    They then have its modules, and wait for the next multirun.
    """
    process = start()
    assert process.stdin
    request = {"folder": str(folder), "work": work, "fork": fork}
    with suppress(BrokenPipeError):  # the caller sees that the process has ended
        process.stdin.write(f"{json.dumps(request)}\n".encode())
    return process


def close() -> None:
    """The process stops its workers and itself once its input ends."""
    global _process
    if _process is not None:
        _process.communicate()
    _process = None
