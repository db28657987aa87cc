"""The one way into fast/, what is done without that folder, and which runs train together."""

import math
from collections import defaultdict
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from early_late.config.schema import AugmentConfig
from early_late.store.identity import TREATMENT, digest, without
from early_late.training.spec import RunSpec

MAX_STACK = 12  # beyond this, a stack's activations fall out of the CPU's cache

MAX_GPU_STACK, MAX_GPU_PARAMETERS = 100, 5_000_000  # runs, and their parameters together
PLAIN = SimpleNamespace(  # fast/stacking.py explains these
    may_stack=lambda run: False,
    stack_size=lambda loader, count: 1,
    accelerated=lambda trainers: nullcontext((trainers[0], [])),
    tuned=lambda model, loader: nullcontext(),
)
HAS_FAST = find_spec("early_late.fast") is not None
speed_ups: Any = import_module("early_late.fast.stacking") if HAS_FAST else PLAIN


def group_runs(runs: list[RunSpec], workers: int, on_gpu: bool = False) -> list[list[RunSpec]]:
    """Put together the runs that may stack, but leave no worker idle."""
    groups = defaultdict(list)
    for run in runs:
        common, may_stack = run.identity, speed_ups.may_stack(run)
        if may_stack:
            common = without(common, *TREATMENT, "gde.")
        if may_stack and on_gpu and _has_plain_batches(run):
            common = without(common, "seed")
        groups[digest([common, may_stack, run.config.device])].append(run)
    jobs = []
    for group in groups.values():
        group.sort(key=_steps_dropping)  # so that the members that drop stay side by side
        largest = min(MAX_GPU_STACK, MAX_GPU_PARAMETERS // group[0].parameter_count)
        limit = min(largest if on_gpu else MAX_STACK, math.ceil(len(runs) / workers))
        count = math.ceil(len(group) / max(1, limit))
        jobs += [group[start::count] for start in range(count)]
    return sorted(jobs, key=len, reverse=True)  # a long job at the end would run alone


def _has_plain_batches(run: RunSpec) -> bool:
    """Whether an example is the same in any batch, so that several seeds can load as one."""
    data = run.data
    is_random = run.config.augment != AugmentConfig() or data.train.draws_random
    return not (is_random or data.source.is_ragged)


def _steps_dropping(run: RunSpec) -> int:
    """Roughly, from a few hundred of them."""
    steps = range(0, run.total_steps, max(1, run.total_steps // 300))
    return len([step for step in steps if run.rate_at(step) > 0])
