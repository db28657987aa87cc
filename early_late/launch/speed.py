"""The one way into fast/, what is done without that folder, and which runs train together."""

import math
from collections import defaultdict
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from early_late.store.identity import TREATMENT, digest, without
from early_late.training.spec import RunSpec

MAX_STACK = 12  # beyond this, a stack's activations fall out of the CPU's cache

PLAIN = SimpleNamespace(  # fast/stacking.py explains these
    may_stack=lambda run: False,
    stack_size=lambda loader, count: 1,
    accelerated=lambda trainers: nullcontext((trainers[0], [])),
    tuned=lambda model, loader: nullcontext(),
)
HAS_FAST = find_spec("early_late.fast") is not None
speed_ups: Any = import_module("early_late.fast.stacking") if HAS_FAST else PLAIN


def group_runs(runs: list[RunSpec], workers: int, stacking: bool = True) -> list[list[RunSpec]]:
    """Put together the runs that may stack, but leave no worker idle."""
    groups = defaultdict(list)
    for run in runs:
        may_stack = speed_ups.may_stack(run)
        common = without(run.identity, *TREATMENT, "gde.") if may_stack else run.identity
        groups[digest([common, may_stack, run.config.device])].append(run)
    limit = min(MAX_STACK, math.ceil(len(runs) / workers)) if stacking else 1
    jobs = []
    for group in groups.values():
        group.sort(key=_steps_dropping)  # so that the members that drop stay side by side
        count = math.ceil(len(group) / limit)
        jobs += [group[start::count] for start in range(count)]
    return sorted(jobs, key=len, reverse=True)  # a long job at the end would run alone


def _steps_dropping(run: RunSpec) -> int:
    """Roughly, from a few hundred of them."""
    steps = range(0, run.total_steps, max(1, run.total_steps // 300))
    return len([step for step in steps if run.rate_at(step) > 0])
