"""Answer a diagnosis's requests from stored scores, or by calling the user's function."""

import re
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from early_late.base.console import say
from early_late.base.errors import UserError
from early_late.dropout.watch import STAYS_ON
from early_late.integrations.own_loop.store import ScoreStore
from early_late.integrations.own_loop.trial import Trial
from early_late.studies import no_verdict
from early_late.studies.sentences import Wording
from early_late.studies.statistics import mean_by_group
from early_late.studies.trials import Request

DIVERGED_ABOVE = 1e100  # the square of a larger score may overflow
# How libraries complain of a diverged model, as in scikit-learn's "Input contains NaN".
NOT_FINITE = re.compile(
    r"\b(nans?|infs?|infinity|non-?finite|not finite|diverged)\b", re.IGNORECASE
)


class Runner:
    store: ScoreStore

    def __init__(self, train: Callable[[Trial], Any], wording: Wording) -> None:
        self.train, self.wording = train, wording
        self.answered = 0
        self.sizes: dict[str, int] = {}  # of the splits

    def open_store(self, output: Path, resume: bool) -> bool:
        """Go on with the latest scores if the function still gives them. Returns whether so."""
        latest = ScoreStore.latest(output, self.wording.kind)
        if latest and (resume or self._repeats(latest)):
            self.store = latest
            return True
        if latest:
            say(
                f"Starting anew. The earlier scores stay in {latest.folder.relative_to(output)}. "
                "If nothing was edited, and training does not repeat exactly, pass resume=True."
            )
        self.store = ScoreStore.new(output, self.wording.kind)
        return False

    def __call__(self, requests: list[Request], title: str) -> list[np.ndarray | None]:
        say(f"{title}:")
        return [self._answer(request) for request in requests]

    def _repeats(self, stored: ScoreStore) -> bool:
        """Train one stored trial of each split again."""
        if len(stored.requests) < len(list(stored.folder.glob("*.npy"))):
            say("The stored trials are not all listed, so they cannot be checked.")
            return False

        def how_telling(request: Request) -> tuple[bool, ...]:
            setting, finished = request.setting, _has_finished(stored.load(request))
            return finished, setting.cutoff_share > 0, setting.rate > 0, setting.lr_factor != 1

        for split in dict.fromkeys(request.split for request in stored.requests):
            request = max((r for r in stored.requests if r.split == split), key=how_telling)
            say(f"Training a stored {split} trial again, as a check: {self._name(request)}")
            if not _agree(stored.load(request), self._train(request)[0]):
                say("It now scores differently.")
                return False
        return True

    def _answer(self, request: Request) -> np.ndarray | None:
        scores = stored = self.store.load(request)
        if scores is None:
            scores, stays_on = self._train(request)
        finished = _has_finished(scores)
        if finished:
            self._check_size(request.split, len(scores))
        if stored is None:
            self.store.save(request, scores, stays_on)

        self.answered += 1
        result = self.wording.metric.spell(scores.mean()) if finished else "diverged"
        line = f"{self.answered:4}. {self._name(request)}: {result}"
        say(line if stored is None else f"{line} (stored)")
        return scores if finished else None

    def _name(self, request: Request) -> str:
        return f"{self.wording.arm(request.setting)}, seed {request.seed}"

    def _train(self, request: Request) -> tuple[np.ndarray, list[str]]:
        """The scores, and the names of what dropped while the schedule said zero."""
        setting, seed, split = request
        trial = Trial(seed, split, kind=self.wording.kind, **asdict(setting))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", STAYS_ON)  # the verdict says it, once
                result = self.train(trial)
        except Exception as error:
            overflowed = isinstance(error, FloatingPointError | OverflowError)
            complained = isinstance(error, ValueError | RuntimeError | AssertionError)
            if not (overflowed or (complained and NOT_FINITE.search(str(error)))):
                error.add_note(f"In {trial}. The trials before it are saved.")
                raise
            say(f"      Counted as diverged: {error!r}")
            result = np.nan
        finally:
            trial.use.close()
        scores = _as_scores(result)
        if _has_finished(scores):
            trial.use.check()
        return scores, trial.use.stays_on()

    def _check_size(self, split: str, size: int) -> None:
        if size > 1:
            no_verdict.check_size(split, size)
        expected = self.sizes.setdefault(split, size)
        if size != expected:
            raise UserError(
                f"train gave {expected} scores on the {split} split, and now {size}. "
                "Score the same examples in every trial."
            )


def _agree(before: Any, now: np.ndarray) -> bool:
    return before.shape == now.shape and np.allclose(before, now, atol=0, equal_nan=True)


def _has_finished(scores: Any) -> bool:
    return bool((abs(scores) < DIVERGED_ABOVE).all())


def _as_scores(result: Any) -> np.ndarray:
    if isinstance(result, tuple) and len(result) == 2:
        scores, groups = _as_scores(result[0]), result[1]
        groups = np.asarray(groups.cpu() if hasattr(groups, "cpu") else groups)
        if groups.shape != scores.shape:
            raise UserError(
                f"train returned {len(scores)} scores, and groups of shape {groups.shape}.\n"
                "Give one group for each score."
            )
        return mean_by_group(scores, groups)
    wanted = "It must return a number, or one for each held-out example."
    if hasattr(result, "detach"):  # a tensor, on any device
        result = result.detach().cpu().double()
    scores = np.atleast_1d(np.squeeze(np.asarray(result)))
    if scores.dtype.kind not in "biuf":
        raise UserError(f"train returned a {type(result).__name__}. {wanted}")
    if scores.ndim > 1 or not scores.size:
        raise UserError(f"train returned scores of shape {scores.shape}. {wanted}")
    return scores.astype(float)
