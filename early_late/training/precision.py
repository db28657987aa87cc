"""What `precision=auto` stands for, and the line that says where and how a run trains."""

import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from early_late.base.errors import UserError
from early_late.config.schema import Config
from early_late.store.folder import RunFolder
from early_late.store.identity import TREATMENT, Identity, settings_key, without
from early_late.store.manifest import read_manifest
from early_late.training.devices import pick_device
from early_late.training.spec import RunSpec


def automatic_precision(config: Config, gpu_on_cluster: bool | None) -> str:
    """No dropout setting has a say in this, so that arms compare."""
    if config.model["_target_"] == "early_late.models.small.MLP":
        return "fp32"  # it is too small to gain from bf16, and stacks need fp32
    if gpu_on_cluster is not None:  # we cannot see a cluster's GPUs, and any of them takes tf32
        return "tf32" if gpu_on_cluster else "fp32"
    return "bf16" if has_fast_bf16(config.device) else "fp32"


def has_fast_bf16(device_name: str) -> bool:
    on_gpu = pick_device(device_name).type == "cuda"
    return on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)


def keep_precision(runs: list[RunSpec], folders: Iterable[Path]) -> None:
    """Let `auto` mean what it meant when a run or study in these folders began the same recipe."""
    begun = {}
    for path in sorted(folders):
        with suppress(UserError):  # a damaged folder, or a newer release's
            manifest = read_manifest(path)
            stored = vars(manifest) if manifest else RunFolder(path).description()
            if stored.get("precision_was_auto") and "precision" in stored["identity"]:
                begun[_recipe(stored["identity"])] = stored["identity"]["precision"]
    for run in runs:
        if run.precision_was_auto and (precision := begun.get(_recipe(run.identity))):
            run.config.precision = run.identity["precision"] = precision


def _recipe(identity: Identity) -> str:
    return settings_key(
        without(identity, *TREATMENT, "precision", "seed", "gde.", "study.", "task.metric")
    )


def describe_device(config: Config, gpu_on_cluster: bool | None = None) -> str:
    precision = config.precision
    if gpu_on_cluster is not None:
        return f"Training on the cluster's {'GPUs' if gpu_on_cluster else 'CPUs'}, in {precision}."
    device = pick_device(config.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    if precision == "tf32" and not has_fast_bf16(config.device):  # the same GPUs have both
        precision = "fp32"
    line = f"Training on the {name}, in {precision}."
    if config.device == "auto" and device.type == "cpu" and _has_nvidia_gpu():
        line += (
            f" There is an NVIDIA GPU that torch {torch.__version__} cannot use: check "
            "CUDA_VISIBLE_DEVICES, update the driver, or install a torch that is built for it."
        )
    return line


def _has_nvidia_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    return bool(
        program and subprocess.run([program, "-L"], capture_output=True).stdout.startswith(b"GPU")
    )
