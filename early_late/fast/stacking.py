"""When runs train as an MLPStack.

The stack does the work of the files in STANDS_IN_FOR without calling them. So it is used only while
they are unedited, and after a trial in which it has matched the plain step on the real model.
"""

import copy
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
from early_late.fast.flat_optimizer import IdleOptimizer
from early_late.fast.kernel_choice import is_close, outcome_of, tuned, tuning_of
from early_late.fast.kernels import has_idle_avx512
from early_late.fast.mlp_stack import MLPStack, evaluation_sizes
from early_late.models.small import MLP
from early_late.store.hashes import code_hash
from early_late.store.identity import digest
from early_late.training.batches import Loader
from early_late.training.devices import using_threads
from early_late.training.spec import RunSpec
from early_late.training.trainer import Trainer

MAX_PARAMETERS = 500_000  # larger models spend their time in the products, and want more threads
TRIAL_RATE = 0.3
# Large inputs reach the parts of an activation function that an untrained model does not.
TRIAL_SCALES = (1, 100)
# A value at the very kink of ReLU can spoil one comparison by rounding alone.
TRIAL_BATCHES = 3

STANDS_IN_FOR = (
    *("training/trainer.py", "training/evaluation.py", "training/optimizer.py"),
    *("models/setup.py", "models/small.py", "dropout/layers.py", "tasks/classification.py"),
)
# After an edit to those files, make the stack do the same, and only then renew this hash.
CHECKED_AGAINST = "9c07bb62f7"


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
        and config.optimizer._target_ is None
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
    library, _ = _passing_library(loader)
    if library is None:
        return 1
    if count == 1 or loader.ranks.device.type != "cpu":
        return count
    return count if outcome_of(_members_round_alike, loader, library, count) else 1


@contextmanager
def accelerated(trainers: list[Trainer]) -> Iterator[tuple[Trainer | MLPStack, list[str]]]:
    """What the loop should train (a stack, or the one trainer, tuned), and lines for train.log."""
    library, notes = _passing_library(trainers[0].loader)
    if library is None:
        [trainer] = trainers
        with tuned(trainer.model, trainer.loader):
            yield trainer, [*notes, *tuning_of(trainer.loader).notes]
    else:
        with _stack_settings():
            yield MLPStack(trainers, library), notes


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


def _passing_library(loader: Loader) -> tuple[str | None, list[str]]:
    """The library of matrix products with which a stack passed its trial, if any, and notes."""
    if not may_stack(loader.run) or loader.ranks.size > 1:
        return None, []
    return outcome_of(_try_libraries, loader)


@_stack_settings()
def _try_libraries(loader: Loader) -> tuple[str | None, list[str]]:
    with closing(_trial_trainer(loader).loader.training_batches(0)) as loaded:
        batches = [next(iter(batch)) for batch in islice(loaded, TRIAL_BATCHES)]
    onednn_pays = loader.ranks.device.type == "cpu" and has_idle_avx512()
    notes: list[str] = []
    for library in ("onednn", "default") if onednn_pays else ("default",):
        try:
            if all(
                any(_step_matches(loader, library, scale * cast(Tensor, x), y) for x, y in batches)
                for scale in TRIAL_SCALES
            ):
                return library, [*notes, "Trains with what matched the plain step: a stack."]
        except (RuntimeError, ValueError) as error:  # an edited MLP may have layers of other shapes
            notes.append(f"Not used: a stack with {library} products, which raised {error!r}")
    return None, notes


def _trial_trainer(loader: Loader) -> Trainer:
    """The same for every seed and schedule: all dropout layers on."""
    run = replace(loader.run.with_seed(0, probe=False), rate_at=lambda step: TRIAL_RATE)
    trainer = Trainer(run, Loader(run, loader.data, loader.ranks))
    trainer.dropout_sites = [site for site in find_sites(trainer.model) if site.kind == "dropout"]
    trainer.optimizer = cast(Any, IdleOptimizer({}))
    return trainer


def _step_matches(loader: Loader, library: str, inputs: Tensor, targets: Tensor) -> bool:
    """Compare predictions and gradients with those of the real module and autograd."""
    plain, member = _trial_trainer(loader), _trial_trainer(loader)
    stack = MLPStack([member], library)
    before = copy.deepcopy(plain.model).eval()
    with torch.no_grad():
        for size in evaluation_sizes(loader):
            rows = inputs[torch.arange(size) % len(inputs)]
            if not is_close(stack.predict(rows)[0].T, before(rows), 1e-4):
                return False
    plain.train_step([(inputs, targets)])
    stack.train_step([(inputs, targets)])
    for start, expected, actual in zip(
        before.parameters(), plain.model.parameters(), member.model.parameters(), strict=True
    ):
        if expected.grad is None or not is_close(cast(Tensor, actual.grad), expected.grad, 1e-4):
            return False
        if not torch.equal(expected, start):  # something other than the optimizer moved it
            return False
    return True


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
