"""The Hydra launcher that the user chose, with defaults that suit our jobs."""

import shutil
import sys
from dataclasses import dataclass
from typing import Any, cast

import joblib
import torch
from omegaconf import DictConfig, OmegaConf

from early_late.base.errors import UserError
from early_late.config.compose import check_sweeper
from early_late.launch.callbacks import Callbacks, callbacks_of
from early_late.launch.speed import group_runs
from early_late.training.devices import pick_device, process_count
from early_late.training.spec import RunSpec

MAX_REQUEUES = 100
MAX_WORKERS = 1000
PLUGIN_TIMEOUT_MINUTES = 60


@dataclass(frozen=True)
class Launcher:
    kind: str  # Joblib, Local (submitit), Slurm or Basic
    node: dict[str, Any]  # the config under hydra.launcher
    workers: int  # jobs at once on this machine
    callbacks: Callbacks | None = None
    gpus: int = 0  # of this machine, that the jobs use
    may_share_gpus: bool = False  # they are NVIDIA's, and the user has left the workers to us

    @property
    def forks(self) -> bool:
        """A forked process cannot use a GPU, nor some of macOS's libraries."""
        return self.kind == "Joblib" and sys.platform == "linux" and not self.gpus

    @property
    def gpu_on_cluster(self) -> bool | None:
        """Whether Slurm's jobs ask for a GPU. None where the jobs run on this machine."""
        if self.kind != "Slurm":
            return None
        requests = self.node | (self.node.get("additional_parameters") or {})
        return any(
            value and (key.startswith("gpus") or (key == "gres" and "gpu" in value))
            for key, value in requests.items()
        )

    def group(self, runs: list[RunSpec]) -> list[list[RunSpec]]:
        """The runs of each job. A tracker's callback expects one to end before the next begins."""
        on_gpu = bool(self.gpus or self.gpu_on_cluster)
        return [[run] for run in runs] if self.callbacks else group_runs(runs, self.workers, on_gpu)

    def check_available(self) -> None:
        if self.kind == "Slurm" and not shutil.which("sbatch"):
            raise UserError("There is no sbatch here. Run this on the cluster, or change launcher.")

    def threads(self, runs: int) -> int | None:
        """Counts finished runs too, so that a retry rounds as the first attempt did."""
        if self.kind == "Slurm":
            return self.node.get("cpus_per_task") or 1
        return max(1, joblib.cpu_count() // min(self.workers, runs))


def choose_launcher(raw: DictConfig) -> Launcher:
    if process_count() > 1:
        raise UserError("torchrun shares out one `train`. For many runs, use hydra/launcher=...")
    check_sweeper(raw)
    node = cast(dict[str, Any], OmegaConf.to_container(raw.hydra.launcher))
    kind = node["_target_"].rpartition(".")[2].removesuffix("Launcher")
    if node.get("nodes", 1) * node.get("tasks_per_node", 1) > 1:
        raise UserError("A job is one process. To spread one run over many, use torchrun.")
    if kind == "Slurm":  # the login node's devices do not matter
        node["max_num_timeout"] = node["max_num_timeout"] or MAX_REQUEUES
        node["submitit_folder"] = "${hydra.sweep.dir}/.submitit/%j"  # where we look for job ids
        return Launcher(kind, node, 1, callbacks_of(raw))

    gpus = 0
    if pick_device(raw.device).type != "cpu":
        gpus = torch.cuda.device_count() if raw.device in ("auto", "cuda") else 1
    workers = gpus or max(1, joblib.cpu_count() // (raw.threads or 1))
    may_share = bool(gpus) and raw.device != "mps" and node.get("n_jobs") == -1
    if kind == "Joblib":
        if node["n_jobs"] == 0 or node["n_jobs"] > MAX_WORKERS:
            raise UserError(f"hydra.launcher.n_jobs must be 1 to {MAX_WORKERS:,}, or -1 for all.")
        workers = workers if node["n_jobs"] == -1 else joblib.effective_n_jobs(node["n_jobs"])
        node |= {"n_jobs": workers, "batch_size": "1"}
    elif kind == "Local":
        if node["timeout_min"] == PLUGIN_TIMEOUT_MINUTES:  # nothing is queueing behind a local job
            node["timeout_min"] = 365 * 24 * 60
        if gpus and node["gpus_per_node"]:
            workers = min(workers, node["gpus_per_node"])
    else:
        workers = 1
    return Launcher(kind, node, workers, callbacks_of(raw), gpus, may_share)
