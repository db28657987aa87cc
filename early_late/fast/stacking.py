"""When runs train as an MLPStack.

The stack does the work of the files in STANDS_IN_FOR without calling them. So it is used only while
they are unedited, and after a trial in which it has matched the plain step on the real model.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from early_late.dropout.sites import find_sites
from early_late.fast.flat_optimizer import ELEMENTWISE, IdleOptimizer
from early_late.fast.kernel_choice import is_close, outcome_of, tuned
from early_late.fast.kernels import has_idle_avx512
from early_late.fast.mlp_stack import MLPStack, evaluation_sizes, is_cpu
from early_late.models.small import MLP
from early_late.store.hashes import code_hash
from early_late.store.identity import digest
from early_late.training.batches import Loader
from early_late.training.devices import using_threads
from early_late.training.spec import RunSpec
from early_late.training.trainer import Trainer

MAX_PARAMETERS = 500_000  # larger models spend their time in the products, and want more threads
TRIAL_RATE = 0.3
# A value at the very kink of ReLU can spoil one comparison by rounding alone.
TRIAL_BATCHES = 3
STACK_NOTE = "Sped up with a stack: quicker code for small MLPs, checked against the plain step."

STANDS_IN_FOR = (
    *("training/trainer.py", "training/evaluation.py", "training/optimizer.py"),
    *("models/setup.py", "models/small.py", "dropout/layers.py", "tasks/classification.py"),
)
# After an edit to those files, make the stack do the same, and only then renew this hash.
CHECKED_AGAINST = "48386bbbf7"


def may_stack(run: RunSpec) -> bool:
    """Whether a trial is worth making."""
    config, dropout = run.config, run.config.dropout
    plain_dropout = dropout.kind == "dropout" and not (dropout.include or dropout.exclude)
    return (
        config.model["_target_"] == f"{MLP.__module__}.MLP"
        and replaced_code_hash() == CHECKED_AGAINST
        and run.parameter_count <= MAX_PARAMETERS
        and (plain_dropout or config.schedule.name == "none")
        and config.task.target_path == "early_late.tasks.classification.Classification"
        and config.task.class_weights is None
        and config.optimizer._target_ in (None, *ELEMENTWISE)
        and not (config.optimizer.freeze or config.optimizer.layer_decay)
        and config.accumulation_steps == 1
        and config.ema_decay is None
        and not (config.clip_grad_norm or config.compile or config.precision == "bf16")
    )


@cache
def replaced_code_hash() -> str:
    return digest([code_hash(Path(__file__).parents[1] / name) for name in STANDS_IN_FOR])


def stack_size(loader: Loader, count: int) -> int:
    """How many of `count` runs train together: all of them, or one at a time."""
    library = _passing_library(loader)
    if library is None:
        return 1
    if count == 1 or not is_cpu(loader):
        return count
    return count if outcome_of(_members_round_alike, loader, library, count) else 1


@contextmanager
def accelerated(trainers: list[Trainer]) -> Iterator[tuple[Trainer | MLPStack, list[str]]]:
    """What the loop should train (a stack, or the one trainer, tuned), and lines for train.log."""
    first = trainers[0]
    if library := _passing_library(first.loader):
        with _stack_settings():
            yield MLPStack(trainers, library), [STACK_NOTE]
    else:
        with tuned(first.model, first.loader) as notes:
            yield first, list(notes)


@contextmanager
def _stack_settings() -> Iterator[None]:
    # The moments of dead units decay into denormals, on which some CPUs crawl.
    torch.set_flush_denormal(True)
    try:
        # A second thread slows a stack down, and would make its rounding depend on its members.
        with using_threads(1):
            yield
    finally:
        torch.set_flush_denormal(False)


def _passing_library(loader: Loader) -> str | None:
    """The library of matrix products with which a stack has passed its trial, if any."""
    is_tried = may_stack(loader.run) and loader.ranks.size == 1
    return outcome_of(_try_libraries, loader) if is_tried else None


@_stack_settings()
def _try_libraries(loader: Loader) -> str | None:
    with closing(loader.training_batches(0)) as loaded:
        batches = [next(iter(batch)) for batch in islice(loaded, TRIAL_BATCHES)]
    onednn_pays = is_cpu(loader) and has_idle_avx512()
    for library in ("onednn", "default") if onednn_pays else ("default",):
        if any(_step_matches(loader, library, cast(Tensor, x), y) for x, y in batches):
            return library
    return None


def _trial_trainer(loader: Loader) -> Trainer:
    """The same for every schedule: all dropout layers on."""
    trainer = Trainer(replace(loader, run=replace(loader.run, rate_at=lambda step: TRIAL_RATE)))
    trainer.dropout_sites = [site for site in find_sites(trainer.model) if site.kind == "dropout"]
    trainer.optimizer = cast(Any, IdleOptimizer({}))
    return trainer


def _step_matches(loader: Loader, library: str, inputs: Tensor, targets: Tensor) -> bool:
    """Compare predictions and gradients with those of the real module and autograd."""
    plain, member = _trial_trainer(loader), _trial_trainer(loader)
    stack, pairs = MLPStack([member], library), []
    with torch.no_grad():
        for size in evaluation_sizes(loader):
            rows = inputs[torch.arange(size) % len(inputs)]
            pairs.append((stack.predict(rows)[0].T, plain.model(rows)))
    plain.train_step([(inputs, targets)])
    stack.train_step([(inputs, targets)])
    for ours, theirs in zip(member.parameters, plain.parameters, strict=True):
        pairs.append((cast(Tensor, ours.grad), theirs.grad))
    return all(is_close(*pair, 1e-4) for pair in pairs)


@_stack_settings()
def _members_round_alike(loader: Loader, library: str, count: int) -> bool:
    """Whether `count` members get the same bits as a stack of one.

    CPU libraries choose their kernels by shape and alignment, and for some odd shapes that changes
    the rounding; multiples of 16 mostly pass. They never look at the values, so a trial on enough
    examples settles it.
    """
    alone, together = (
        MLPStack([_trial_trainer(loader) for _ in range(members)], library)
        for members in (1, count)
    )
    classes, features = alone.weights[-1].shape[1], alone.weights[0].shape[2]
    rng = torch.Generator().manual_seed(0)
    for size in {loader.run.batch_size, *evaluation_sizes(loader)}:
        for _ in range(min(64, 1 + 1024 // size)):
            inputs = torch.randn(size, features, generator=rng)
            targets = torch.randint(classes, (size,), generator=rng)
            results = []
            for stack in (alone, together):
                stack.backward(inputs, targets)
                gradients = [*stack.weight_gradients, *stack.bias_gradients]
                results.append([stack.predict(inputs), *gradients])
            if not all((one == many).all() for one, many in zip(*results, strict=True)):
                return False
    return True
