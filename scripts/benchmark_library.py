"""The library's two entry points, against what a user would write in their place."""

import copy
import timeit
from collections.abc import Callable

import torch
from benchmark_work import recipe_of
from hand_written import DEVICE, loss_of, steps
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from early_late import DropoutScheduler, measure_gradients
from early_late.config.compose import Composer
from early_late.training.prepare import prepare


def time_library() -> None:
    torch.set_num_threads(1)
    for name in ("mlp", "vit_micro"):
        run = prepare(Composer([f"model={name}", "dataset.train_size=4096"]).config())
        recipe = recipe_of([run], 256)
        model = copy.deepcopy(recipe.model).to(DEVICE)
        scheduler = DropoutScheduler(model, "early", 0.1, cutoff_step=10**6)
        training = steps(recipe, model, [0.0] * run.total_steps)
        for _ in range(3):  # the scheduler checks the first updates
            next(training)
            scheduler.step()
        ours = milliseconds(scheduler.step, 1000)
        scheduler.set_step(10**6)
        step = milliseconds(training.__next__, 10)
        print(f"DropoutScheduler.step() on {name}: {ours:.3f} ms, {ours / step:.2%} of a step")

        batches = list(recipe.train.batches(recipe.batch_size, training=True))
        scheduler.set_step(0)
        ours = milliseconds(lambda m=model, b=batches: measure_gradients(m, loss_of, b, b), 1)
        theirs = milliseconds(lambda m=model, b=batches: hand_written_gde(m, b), 1)
        print(f"measure_gradients on {name}: {ours:.0f} ms, {theirs / ours:.2f}× B")


def hand_written_gde(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> float:
    def gradient(inputs: Tensor, targets: Tensor) -> Tensor:
        parts = torch.autograd.grad(loss_of(model(inputs), targets), list(model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    model.eval()
    reference = sum(gradient(*batch) for batch in batches)
    model.train()
    cosines = [cosine_similarity(gradient(*batch), reference, dim=0) for batch in batches]
    return float((1 - torch.stack(cosines)).mean() / 2)


def milliseconds(work: Callable, number: int) -> float:
    def finished() -> None:
        work()
        torch.get_device_module(DEVICE).synchronize()

    return 1000 * min(timeit.repeat(finished, number=number, repeat=3)) / number
