"""The Hydra program that pool.py starts. Its launcher calls `run_job` for each job number.

It leads its own process group. So a terminal's Ctrl-C reaches only the supervisor, one signal
reaches every worker, and a pool that breaks cannot take the command down.

A job may run on another machine, so it comes as the file NUMBER.job. It answers with the files
NUMBER.started, which grows to FULL_PROGRESS bytes, and NUMBER.ended, which holds any error.
"""

import gc
import itertools
import json
import os
import pkgutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import hydra
from filelock import FileLock, Timeout
from joblib.externals.loky.backend.context import set_start_method
from omegaconf import DictConfig

from early_late.base.errors import Stopped, first_line
from early_late.base.files import write_text
from early_late.launch.stopping import StopRequest

FULL_PROGRESS = 1000
LOG = "launcher.log"


class Job(NamedTuple):
    number: int
    runs: list
    threads: int | None
    callbacks: Any  # the user's, for Hydra
    shared: Path  # a pickle of what all jobs need, which may be large


def main(preloads: list[str]) -> None:
    """Import these modules or call these functions, and run each multirun of pool.submit."""
    requests: SimpleQueue[dict] = SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    gc.set_threshold(100_000)  # as in cli.main
    for name in preloads:
        if requests.empty() and callable(loaded := pkgutil.resolve_name(name)):
            loaded()
    gc.freeze()  # or each forked worker would copy all that memory at its first collection
    while True:
        request = requests.get()
        _log_to(request["folder"])
        if request["fork"]:
            pkgutil.resolve_name(request["work"])  # imported once, for all workers
            set_start_method("fork", force=True)
        sys.argv[1:] = ["--multirun", "--config-path", request["folder"], "hydra/launcher=chosen"]
        hydra.main(config_name="launch")(run_job)()
        if not request["fork"]:
            return


def run_job(config: DictConfig) -> None:
    """A failure goes into the job's answer. If it were raised, the launcher would give up."""
    job = Path(config.folder, f"{config.job}.job")
    job.with_suffix(".started").touch()
    if "SUBMITIT_EXECUTOR" not in os.environ:  # which keeps a log for each job
        _log_to(config.folder)
    elif os.environ["SUBMITIT_EXECUTOR"] == "local":  # it overwrites the user's choice of GPUs
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if config.visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = config.visible_gpus
    gc.set_threshold(100_000)
    work, shown, error = pkgutil.resolve_name(config.work), 0, ""

    def show_share(share: float) -> None:
        nonlocal shown
        if int(share * FULL_PROGRESS) > shown:
            shown = int(share * FULL_PROGRESS)
            os.truncate(job.with_suffix(".started"), shown)

    with StopRequest() as stop:
        try:
            work(job.read_bytes(), claim_slot(job.parent)[0], stop, show_share)
        except Stopped:
            pass
        except Exception as failure:
            traceback.print_exc()
            error = first_line(failure)
    if stop.signal_number == signal.SIGUSR2:
        signal.raise_signal(signal.SIGUSR2)  # now that we have saved, submitit may requeue the job
    if stop:
        os._exit(128 + stop.signal_number)  # returning would make the pool send the next job
    write_text(job.with_suffix(".ended"), error)


@cache
def claim_slot(folder: Path) -> tuple[int, FileLock]:
    """The lowest number that no other live worker holds, and the lock that keeps it ours."""
    for slot in itertools.count():
        lock = FileLock(folder / f"slot{slot}.lock", timeout=0)
        with suppress(Timeout):
            lock.acquire()
            break
    return slot, lock


def _listen(requests: SimpleQueue) -> None:
    # Unbuffered, since a forked worker would inherit a buffer's lock.
    with open(0, "rb", buffering=0) as pipe:
        for line in pipe:
            requests.put(json.loads(line))
    os.killpg(0, signal.SIGTERM)  # the command has ended, or died


def _log_to(folder: str) -> None:
    with Path(folder, LOG).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
