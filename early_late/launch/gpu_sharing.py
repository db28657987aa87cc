"""How many runs share a GPU. A small one leaves it idle while Python prepares its next step."""

from dataclasses import replace

import joblib
import torch
from torch import Tensor, nn

from early_late.data.splits import TensorSplit
from early_late.data.user_dataset import MAX_KEPT_BYTES
from early_late.launch.launcher import Launcher
from early_late.launch.speed import speed_ups
from early_late.models.build import BYTES_PER_TRAINED_VALUE, call
from early_late.models.setup import model_of
from early_late.models.trial import trial_batch
from early_late.store.identity import TREATMENT, digest, without
from early_late.training.spec import RunSpec

MAX_RUNS_ON_A_GPU = 4
PROCESS_BYTES = 1 << 30  # for CUDA itself
MARGIN = 3  # for masks, the backward pass, the probe and the allocator's slack


def with_shared_gpus(launcher: Launcher, runs: list[RunSpec]) -> Launcher:
    """Several workers for each GPU, as far as its free memory and the cores allow."""
    if not launcher.may_share_gpus or len(runs) <= launcher.gpus:
        return launcher
    # A stack fills a GPU alone, and one batch says little about sequences of other lengths.
    if any(speed_ups.may_stack(run) or run.data.source.is_ragged for run in runs):
        return launcher
    recipes = {digest(without(run.identity, *TREATMENT, "seed", "gde.")): run for run in runs}
    needed = max(map(memory_needed, recipes.values()))
    named = torch.device(runs[0].config.device.replace("auto", "cuda")).index
    gpus = range(launcher.gpus) if named is None else [named]
    if any(torch.cuda.get_device_properties(gpu).total_memory < 2 * needed for gpu in gpus):
        return launcher  # asking for the free memory would itself take some
    free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
    each = min(MAX_RUNS_ON_A_GPU, free // needed, joblib.cpu_count() // launcher.gpus)
    workers = launcher.gpus * max(1, each)
    return replace(launcher, workers=workers, node=launcher.node | {"n_jobs": workers})


def memory_needed(run: RunSpec) -> int:
    """In bytes, from what a trial pass keeps for its backward pass."""
    data, kept = run.data, []
    inputs, targets = trial_batch(run.config, data)

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            kept.append(tensor.numel() * tensor.element_size())
        return tensor.detach()

    model = model_of(run.config, data)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run.task.loss(call(model, inputs), targets)
    activations = sum(kept) * run.micro_batch_size // len(targets)
    training = activations + BYTES_PER_TRAINED_VALUE * run.parameter_count
    # A set in memory lies on the GPU whole. A user's Dataset does so only up to a limit.
    in_memory = [split for split in (data.train, data.held_out) if isinstance(split, TensorSplit)]
    dataset = sum(split.inputs.nbytes + split.targets.nbytes for split in in_memory)
    return PROCESS_BYTES + (dataset or 2 * MAX_KEPT_BYTES) + MARGIN * training
