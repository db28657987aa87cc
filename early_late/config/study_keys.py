"""The keys under study and diagnose, each with its type, meaning and check."""

from dataclasses import dataclass
from typing import Any

from early_late.config.settings import (
    BELOW_ONE,
    FRACTION,
    MISSING,
    POSITIVE,
    between,
    one_of,
    setting,
)

SEEDS = between(1, 1000)


@dataclass
class StudyConfig:
    name: str = setting(MISSING, "Names the folder and figure; by default, the file's name.")
    key: str | None = setting(None, "The key or group that varies.")
    values: list[Any] | None = setting(None, "The values of `study.key`.")
    shares: list[float] | None = setting(None, "Default values, as shares of `epochs`.", BELOW_ONE)
    lr_factors: list[float] = setting(
        [0.25, 0.5, 1.0, 2.0, 4.0, 8.0], "For your own loop, the values of `study=lr`.", POSITIVE
    )
    second_key: str | None = setting(None, "A second key, for a grid over both.")
    second_values: list[Any] | None = setting(None, "The values of `study.second_key`.")
    schedules: list[str] | None = setting(
        None, "Each runs at every value. Null: the recipe's, or `early` if that is a reference."
    )
    references: list[str] = setting(["none"], "The schedules to compare with.")
    seeds: int = setting(10, "For each arm, counted from `seed`.", SEEDS)
    metric: str = setting(
        "final", "The epoch to compare at. Or `best`, which flatters.", one_of("final", "best")
    )
    tune_key: str | None = setting(None, "Each arm tunes this key on validation data.")
    tune_values: list[Any] | None = setting(None, "The values to try. Null: `study.values`.")
    tune_seeds: int = setting(5, "For tuning, counted from `seed` + 1000.", SEEDS)
    skip_unfit: bool = setting(False, "Leave out values that the model or data cannot take.")
    scale_lr: bool = setting(False, "Scale `optimizer.lr` with `batch_size`.")
    probe_points: int | None = setting(
        None,
        "Measure every seed's gradients at this many steps, with `gde.cosine`, against the whole "
        "set. Your own `gde` keys win.",
        between(2, 10_000),
    )
    experiment: str | None = setting(None, "The recipe to use if you name none.")


@dataclass
class DiagnoseConfig:
    seeds: int = setting(6, "The most to find the regime, and those to confirm.", between(2, 1000))
    search_seeds: int = setting(3, "For the candidates that lead after one seed.", SEEDS)
    max_runs: int | None = setting(
        None, "A cap, finished runs included: at least 10, or 8 without tuning.", POSITIVE
    )
    cutoff_shares: list[float] = setting(
        [1 / 12, 1 / 6, 1 / 2], "The cutoffs to try, as shares of the run.", FRACTION
    )
    rate_factors: list[float] = setting([1.0, 2.0], "Times `dropout.rate`, up to 0.9.", POSITIVE)
    lr_factors: list[float] = setting(
        [1 / 3, 3.0], "Times `optimizer.lr`. `[]` turns tuning off.", POSITIVE
    )

    @property
    def tunes_lr(self) -> bool:
        return any(factor != 1 for factor in self.lr_factors)
