"""Early and late dropout for any PyTorch model, and the gradient measures that explain it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from early_late.cli.from_python import diagnose as diagnose
    from early_late.cli.from_python import sweep as sweep
    from early_late.cli.from_python import train as train
    from early_late.dropout.scheduler import DropoutScheduler as DropoutScheduler
    from early_late.finished.trained_run import load_run as load_run
    from early_late.gradients.measure import measure_gradients as measure_gradients
    from early_late.gradients.statistics import GradientStats as GradientStats
    from early_late.integrations.own_loop.trial import Trial as Trial
    from early_late.integrations.own_loop.trial import current_trial as current_trial
    from early_late.report.tables import load_results as load_results
    from early_late.studies.verdict import Verdict as Verdict

__version__ = "0.3.0"

_MODULES = {
    "DropoutScheduler": "dropout.scheduler",
    "GradientStats": "gradients.statistics",
    "Trial": "integrations.own_loop.trial",
    "Verdict": "studies.verdict",
    "current_trial": "integrations.own_loop.trial",
    "diagnose": "cli.from_python",
    "load_results": "report.tables",
    "load_run": "finished.trained_run",
    "measure_gradients": "gradients.measure",
    "sweep": "cli.from_python",
    "train": "cli.from_python",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `early-late --help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'early_late' has no attribute {name!r}")
    return getattr(import_module(f"early_late.{_MODULES[name]}"), name)
