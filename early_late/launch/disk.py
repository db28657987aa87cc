"""How much disk space runs will take, and whether there is so much."""

import shutil

from early_late.base.errors import UserError
from early_late.launch.grouping import MAX_STACK
from early_late.launch.launcher import Launcher
from early_late.launch.speed import speed_ups
from early_late.models.setup import model_of
from early_late.store.identity import TREATMENT, digest, without
from early_late.training.spec import RunSpec

LOG_BYTES = 60_000  # a run's config, tables, log and TensorBoard events
SCORE_BYTES = 8  # for each held-out example


def check_disk(stages: list[list[RunSpec]], launcher: Launcher) -> int:
    """Refuse runs that cannot fit. Returns the most bytes that they will take at any time."""
    pending = [run for runs in stages for run in runs if not run.folder.is_final()]
    if not pending:
        return 0
    sizes: dict[str, tuple[int, int]] = {}
    kept = in_training = 0
    for run in pending:
        key = digest(without(run.identity, *TREATMENT, "seed", "gde.", "optimizer.lr"))
        if key not in sizes:
            sizes[key] = _sizes(run)
        weights, results = sizes[key]
        kept += results + weights if run.keeps_weights else results
        # Every run has weights while it trains, and twice over as a checkpoint replaces the last.
        at_once = len(pending) if launcher.kind == "Slurm" else launcher.workers
        if speed_ups.may_stack(run):
            at_once *= MAX_STACK
        in_training = max(in_training, weights * min(at_once, len(pending)))

    needed, folder = kept + in_training, pending[0].folder.path.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise UserError(
            f"These runs need about {spell_bytes(needed)} of disk, and {existing} has "
            f"{spell_bytes(free)} free.\nMake room, choose another output_dir, or use fewer seeds."
        )
    return needed


def spell_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):.0f} MB"


def _sizes(run: RunSpec) -> tuple[int, int]:
    """The bytes of its weights with the optimizer's state, and of all else."""
    data, optimizer = run.data, run.config.optimizer
    model = model_of(run.config, data)
    copies = 2  # as Adam keeps; a guess for the user's own optimizer
    if optimizer.name == "sgd":
        copies = 1 if optimizer.momentum else 0
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    stored = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return stored + copies * trained, LOG_BYTES + SCORE_BYTES * len(data.held_out)
