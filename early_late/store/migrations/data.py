"""Which stored runs need their data read and split as an earlier release did."""

from early_late.config.schema import DatasetConfig
from early_late.data import arrays
from early_late.data.run_data import EarlierSplit
from early_late.data.splits import Source


def earlier_reading(config: DatasetConfig, description: dict) -> EarlierSplit | None:
    """For the run that has this identity.json, and no split.npz."""
    if description.get("format_version") == 1 and config.name in ("table", "folder", "imagenet"):
        from early_late.store.migrations.first_release_data import load  # pandas is a slow import

        return EarlierSplit(read=load)
    if description.get("format_version") in (1, 2):
        return EarlierSplit(read=_arrays if config.name == "arrays" else None)
    return None


def _arrays(config: DatasetConfig, task: str) -> Source:
    """Floats kept their channels last."""
    return arrays.load(config, task, floats_are_images=False)
