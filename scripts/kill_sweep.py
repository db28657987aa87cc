"""Kill a small sweep at random moments, and check that it ends as an undisturbed one does.

    python scripts/kill_sweep.py [--kills 50] [--seed 0]

SIGINT, SIGTERM and SIGKILL take turns; SIGKILL goes to every process at once. A sweep that
finishes early is checked, and a new one takes the remaining kills.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SWEEP = ["sweep", "study.seeds=2", "study.values=[1,4]"]
SWEEP += ["dataset.train_size=8192", "batch_size=32", "epochs=6", "device=cpu"]
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)


def start(folder: Path) -> psutil.Popen:
    command = [sys.executable, "-m", "early_late", *SWEEP, f"output_dir={folder}"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(folder: Path) -> dict[Path, bytes]:
    process = start(folder)
    errors = process.communicate()[1]
    if process.returncode:
        raise SystemExit(f"The sweep failed: {errors}")
    return tables(folder)


def tables(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.csv")}


def kill(process: psutil.Popen, number: int) -> None:
    family = [process, *process.children(recursive=True)]
    for member in family if number == signal.SIGKILL else [process]:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)
    errors = process.communicate(timeout=30)[1]
    if "Traceback" in errors:
        raise SystemExit(f"A traceback: {errors}")
    for member in psutil.wait_procs(family[1:], timeout=0.5)[1]:
        with suppress(psutil.NoSuchProcess):
            if member.status() != psutil.STATUS_ZOMBIE:
                raise SystemExit(f"A process was left behind: {member.cmdline()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        expected = finish(Path(scratch, "undisturbed"))
        length = time.monotonic() - started
        kills = sweeps = resumes = 0
        while kills < options.kills:
            sweeps += 1
            folder = Path(scratch, f"killed{sweeps}")
            while kills < options.kills and not (folder / "report.html").exists():
                process, number = start(folder), SIGNALS[kills % 3]
                moment = rng.triangular(0, 0.9 * length, 0.7 * length)  # mostly in training
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=moment)
                if process.poll() is None:
                    kill(process, number)
                    kills += 1
                    print(f"{kills}: {number.name} after {moment:.1f} s", flush=True)
                elif process.returncode:
                    raise SystemExit(f"The sweep failed by itself, with {process.returncode}.")
            if finish(folder) != expected:
                raise SystemExit("The tables differ from those of the undisturbed sweep.")
            resumes += sum(log.read_text().count("Resumed") for log in folder.rglob("train.log"))
    print(f"{kills} kills, {sweeps} sweeps, {resumes} resumes in mid-run: every CSV file is equal.")


if __name__ == "__main__":
    main()
