"""Early and late dropout for any PyTorch model, and the gradient measures that explain it."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from early_late.cli.from_python import diagnose as diagnose
    from early_late.cli.from_python import sweep as sweep
    from early_late.cli.from_python import train as train
    from early_late.dropout.scheduler import DropoutScheduler as DropoutScheduler
    from early_late.finished.trained_run import TrainedRun
    from early_late.gradients.measure import measure_gradients as measure_gradients
    from early_late.gradients.statistics import GradientStats as GradientStats
    from early_late.integrations.own_loop.trial import Trial as Trial
    from early_late.integrations.own_loop.trial import current_trial as current_trial
    from early_late.studies.verdict import Verdict as Verdict

__version__ = "0.3.0"

_MODULES = {
    "DropoutScheduler": "dropout.scheduler",
    "GradientStats": "gradients.statistics",
    "Trial": "integrations.own_loop.trial",
    "Verdict": "studies.verdict",
    "current_trial": "integrations.own_loop.trial",
    "diagnose": "cli.from_python",
    "measure_gradients": "gradients.measure",
    "sweep": "cli.from_python",
    "train": "cli.from_python",
}
__all__ = ["load_results", "load_run"]
__all__ += _MODULES


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `early-late --help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'early_late' has no attribute {name!r}")
    return getattr(import_module(f"early_late.{_MODULES[name]}"), name)


def load_run(folder: str | Path, *overrides: str) -> "TrainedRun":
    """A finished run's model, classes and curves. It predicts without its training data.

    For a run that stored no preprocessing, overrides such as "dataset.path=..." say where that is.
    """
    from early_late.finished.trained_run import open_trained

    return open_trained(Path(folder).expanduser(), overrides)


def load_results(*folders: str | Path) -> "pd.DataFrame":
    """A row for each run in the folders: what results.csv holds, and the run's `path`."""
    from early_late.report.collect import collect
    from early_late.report.tables import run_table

    results = collect([Path(folder).expanduser() for folder in folders])
    paths = [run.folder.path for run in results.runs]
    return run_table(results).assign(path=paths)
