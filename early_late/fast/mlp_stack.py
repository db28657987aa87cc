"""Several MLPs in one set of batched matrix products, with the backward pass written out.

A small model's step is mostly overhead, which the members share. No operation mixes their numbers.
Activations are (member, unit, example), which keeps the long axis innermost. stacking.py decides
when this is used.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from early_late.base.randomness import Stream, derive, seed_torch
from early_late.base.tensors import send
from early_late.data.splits import Request
from early_late.dropout.layers import random_levels, threshold_and_scale
from early_late.fast.flat_optimizer import FlatOptimizer, IdleOptimizer, TorchOptimizer
from early_late.fast.kernels import onednn_products
from early_late.training.batches import Batch, Loader
from early_late.training.evaluation import evaluation_sets
from early_late.training.history import Evaluation
from early_late.training.trainer import Trainer

VECTOR = 64  # the optimizer rounds the values past its last whole vector differently
PRODUCT_SIZE = 512  # examples in one product of an evaluation, so that it stays in the cache
SCORING_SIZE = 4 * PRODUCT_SIZE  # examples that the task scores at once
GPU_SIZE = 4096  # for both: there, the number of operations is what costs
PROBE_SIZE = 2048
MASKS = -3  # their slot of reused memory. The layers count from 0, and the errors take -1 and -2.


class MLPStack:
    """Stands in for a Trainer in the loop. Its members differ only in drop rates and seeds.

    Each member's parameters, gradients and optimizer state are views of the stack's, so that
    probes and checkpoints work on a member as on any other Trainer.
    """

    def __init__(self, members: list[Trainer], library: str) -> None:
        self.members, self.use_onednn = members, library == "onednn"
        first = members[0]
        self.run, self.step, self.device = first.run, first.step, first.ranks.device
        loaders = {member.run.config.seed: member.loader for member in members}
        self.seeds = list(loaders)
        self.loader = first.loader if len(loaders) == 1 else JoinedLoader(list(loaders.values()))
        places = [self.seeds.index(member.run.config.seed) for member in members]
        self.seed_of_member = torch.tensor(places, device=self.device)

        # All weights lie in one flat tensor and all biases in another: two tensors to update.
        self.places: dict[str, tuple[str, slice, torch.Size]] = {}
        ends = {"weight": 0, "bias": 0}
        for name, parameter in first.model.named_parameters():
            kind, size = name.rpartition(".")[2], len(members) * parameter.numel()
            self.places[name] = kind, slice(ends[kind], ends[kind] + size), parameter.shape
            ends[kind] += math.ceil(size / VECTOR) * VECTOR
        self.flat = {kind: torch.zeros(end, device=self.device) for kind, end in ends.items()}
        for tensor in self.flat.values():
            tensor.grad = torch.zeros_like(tensor)
        config = self.run.config.optimizer
        self.optimizer = (TorchOptimizer if config._target_ else FlatOptimizer)(config, self.flat)
        for member in members:
            resumed_state = member.optimizer.state if member.step else {}
            state = {p: resumed_state.get(p, {}) for p in member.model.parameters()}
            member.optimizer = cast(Any, IdleOptimizer(state))
        values, gradients = zip(*map(self._share_with_members, self.places), strict=True)
        self.weights, self.biases = values[::2], [bias[:, :, None] for bias in values[1::2]]
        self.weight_gradients, self.bias_gradients = gradients[::2], gradients[1::2]

        self.scratch: dict[tuple[int, int, int], Tensor] = {}
        self.dropping: slice | None = None  # the members that drop, and their rates
        self.rates: list[float] = []
        augment = self.run.config.augment
        if not (augment.mixup or augment.cutmix):  # then examples do not interact
            for member in members:
                member.probe.chunk_size = max(self.run.micro_batch_size, PROBE_SIZE)

    def train_step(self, batch: Batch) -> None:
        [(inputs, targets)] = cast("Iterable[tuple[Tensor, Tensor]]", batch)
        rates = [member.run.rate_at(self.step) for member in self.members]
        self._draw_masks(rates, len(inputs) // len(self.seeds))
        self.backward(inputs, targets)
        self.optimizer.step(self.run.lr_at(self.step))
        self.step += 1
        for member in self.members:
            member.step = self.step

    def measure(self) -> None:
        """A member that has diverged idles on, and harms no other."""
        if self.run.evaluates_at(self.step):
            for member, evaluation in zip(self.members, self._evaluate(), strict=True):
                if member.history.needs_evaluation(self.step):
                    member.history.add_evaluation(self.step, evaluation)
        if probed := [member for member in self.members if member.run.probe_steps]:
            with self.choosing_library():
                for member in probed:
                    member.measure()

    def is_running(self) -> bool:
        return any(member.is_running() for member in self.members)

    def backward(self, inputs: Tensor, targets: Tensor) -> None:
        """The batch has each seed's examples in turn."""
        rows = self._by_member(inputs.flatten(1).unflatten(0, (len(self.seeds), -1)))
        targets = self._by_member(targets.unflatten(0, (len(self.seeds), -1)))
        with self.choosing_library():
            *hidden, logits = self._activations(rows, training=True)
            if targets.ndim == 2:
                wanted = torch.zeros_like(logits[: len(rows)]).scatter_(1, targets[:, None], 1.0)
            else:
                wanted = targets.mT
            if smoothing := self.run.config.label_smoothing:
                wanted = wanted * (1 - smoothing) + smoothing / wanted.shape[1]
            # The gradient of the mean cross-entropy by the logits, then by each layer's output.
            error = logits.softmax(1).sub_(wanted).div_(rows.shape[1])
            for layer in range(len(hidden), 0, -1):
                below = hidden.pop()
                torch.bmm(error, below.mT, out=self.weight_gradients[layer])
                torch.sum(error, 2, out=self.bias_gradients[layer])
                slot = -2 if layer % 2 else -1  # two buffers take turns
                spare = self._scratch(slot, *below.shape[1:])
                error = torch.bmm(self.weights[layer].mT, error, out=spare)
                # Nothing flows through a zero, whether ReLU or the mask made it.
                torch.ops.aten.threshold_backward.grad_input(error, below, 0, grad_input=error)
                if self.dropping:
                    error[self.dropping].mul_(self.scales)
            self._times_shared(error, rows, self.weight_gradients[0])
            torch.sum(error, 2, out=self.bias_gradients[0])

    def predict(self, inputs: Tensor) -> Tensor:
        """Logits with dropout off, as (member, class, example)."""
        size = _evaluation_sizes(self.loader)[0]
        parts = inputs.flatten(1)[None].split(size, dim=1)
        logits = inputs.new_empty(*self.weights[-1].shape[:2], len(inputs))
        with self.choosing_library():
            for rows, columns in zip(parts, logits.split(size, dim=2), strict=True):
                columns.copy_(self._activations(rows, training=False)[-1])
        return logits

    def _evaluate(self) -> list[Evaluation]:
        evaluations: list[Evaluation] = [{} for _ in self.members]
        for name, (split, indices) in evaluation_sets(self.loader).items():
            chunks = self.loader.chunks(indices, _evaluation_sizes(self.loader)[1])
            by_chunk = [
                self._scores(cast(Tensor, x), y) for x, y in self.loader.plain(split, chunks)
            ]
            whole = {
                key: torch.cat([chunk[key] for chunk in by_chunk], dim=1).cpu().numpy()
                for key in by_chunk[0]
            }
            for number, evaluation in enumerate(evaluations):
                evaluation[name] = self.run.task.weigh(
                    {k: v[number].copy() for k, v in whole.items()}
                )
        return evaluations

    def _scores(self, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """By metric, as (member, example)."""
        logits, count = self.predict(inputs), len(self.members)
        if is_cpu(self.loader):  # one by one, since a value's place in a vector affects rounding
            each = [self.run.task.scores(own.T, targets) for own in logits]
            return {key: torch.stack([scores[key] for scores in each]) for key in each[0]}
        scores = self.run.task.scores(logits.mT.flatten(0, 1), targets.repeat(count))
        return {key: values.view(count, -1) for key, values in scores.items()}

    def _by_member(self, by_seed: Tensor) -> Tensor:
        """A single seed's values serve all members as they are."""
        return by_seed if len(by_seed) == 1 else by_seed.index_select(0, self.seed_of_member)

    def _share_with_members(self, name: str) -> tuple[Tensor, Tensor]:
        """Move one parameter of all members into the stack. Returns its values and gradients."""
        kind, span, shape = self.places[name]
        flat = self.flat[kind]

        def stacked(tensor: Tensor) -> Tensor:
            return tensor[span].view(len(self.members), *shape)

        values, gradients = stacked(flat), stacked(cast(Tensor, flat.grad))
        for number, member in enumerate(self.members):
            parameter = member.model.get_parameter(name)
            parameter.data = values[number].copy_(parameter.data)
            parameter.grad = gradients[number]
            own_state = member.optimizer.state[parameter]  # empty, unless the run was resumed
            for slot, tensor in self.optimizer.state[kind].items():
                view = tensor if tensor.ndim == 0 else stacked(tensor)[number]
                own_state[slot] = view.copy_(own_state.get(slot, torch.zeros(())))
        return values, gradients

    def _draw_masks(self, rates: list[float], examples: int) -> None:
        """From the numbers that the Dropout layers would draw. A seed's members share them."""
        # Masks go only over the span of members that drop. Inside it, a rate of 0 multiplies by 1.
        active = [number for number, rate in enumerate(rates) if rate > 0]
        layers, units = len(self.weights) - 1, self.weights[0].shape[1]
        self.dropping = slice(active[0], active[-1] + 1) if active and layers else None
        if not self.dropping:
            return
        if rates[self.dropping] != self.rates:
            self.rates = rates[self.dropping]
            pairs = torch.tensor([threshold_and_scale(rate) for rate in self.rates])
            self.thresholds, self.scales = send(pairs, self.device).T[..., None, None]
        levels: list[Tensor] = []
        for seed in self.seeds:
            seed_torch(derive(seed, Stream.MASKS, self.step, 0, 0), self.device)
            if is_cpu(self.loader) and examples * units % 4 == 0:  # then one draw gives the same
                levels += random_levels((layers, examples, units), self.device).unbind()
            else:
                levels += [random_levels((examples, units), self.device) for _ in range(layers)]
        by_seed = torch.stack(levels).view(len(self.seeds), layers, examples, units).mT
        drawn = self._by_member(by_seed.to(torch.float32, memory_format=torch.contiguous_format))
        masks = self._scratch(MASKS, layers * units, examples)[self.dropping]
        drawn = drawn.flatten(1, 2) if len(drawn) == 1 else drawn[self.dropping].flatten(1, 2)
        torch.ge(drawn, self.thresholds, out=masks).mul_(self.scales)
        self.masks = masks.unflatten(1, (layers, units))

    def _scratch(self, slot: int, units: int, examples: int) -> Tensor:
        """Reused memory: tensors of this size would be mapped and zeroed anew at every step."""
        key = slot, units, examples
        if key not in self.scratch:
            self.scratch[key] = torch.empty(len(self.members), units, examples, device=self.device)
        return self.scratch[key]

    def _activations(self, rows: Tensor, training: bool) -> list[Tensor]:
        """The output of every layer. Outside training only the last is valid: they take turns."""
        outputs: list[Tensor] = []
        examples = rows.shape[1]
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            output = self._scratch(layer if training else layer % 2, weight.shape[1], examples)
            if layer == 0:
                self._times_shared(weight, rows.mT, output)
            else:
                outputs[-1].relu_()
                if training and self.dropping:
                    outputs[-1][self.dropping].mul_(self.masks[:, layer - 1])
                torch.bmm(weight, outputs[-1], out=output)
            outputs.append(output.add_(bias))
        return outputs

    def _times_shared(self, stacked: Tensor, shared: Tensor, out: Tensor) -> None:
        # One tall product pays in oneDNN. Other libraries gain little from it, and more often
        # round it differently from a lone member's.
        if self.use_onednn and len(shared) == 1:
            torch.mm(stacked.flatten(0, 1), shared[0], out=out.flatten(0, 1))
        else:
            torch.bmm(stacked, shared.expand(len(stacked), -1, -1), out=out)

    def choosing_library(self) -> AbstractContextManager:
        return onednn_products() if self.use_onednn else nullcontext()


class JoinedLoader(Loader):
    """Loads the batches of several seeds as one. It cannot augment."""

    def __init__(self, loaders: list[Loader]) -> None:
        super().__init__(**vars(loaders[0]))
        self.loaders = loaders

    def training_requests(self, start: int) -> Iterator[Request]:
        for requests in zip(*(each.training_requests(start) for each in self.loaders), strict=True):
            yield Request(np.concatenate([request.indices for request in requests]))


def evaluation_sizes(loader: Loader) -> set[int]:
    """The numbers of examples in the products of an evaluation."""
    sizes: set[int] = set()
    product_size, scoring_size = _evaluation_sizes(loader)
    for _, indices in evaluation_sets(loader).values():
        for chunk in loader.chunks(indices, scoring_size):
            sizes.update(map(len, torch.from_numpy(chunk).split(product_size)))
    return sizes


def _evaluation_sizes(loader: Loader) -> tuple[int, int]:
    """The examples in one product, and those that are scored at once."""
    train = loader.data.train
    if max(len(train.classes), math.prod(train.shape)) > 1000:
        return PRODUCT_SIZE, PRODUCT_SIZE
    return (PRODUCT_SIZE, SCORING_SIZE) if is_cpu(loader) else (GPU_SIZE, GPU_SIZE)


def is_cpu(loader: Loader) -> bool:
    return loader.ranks.device.type == "cpu"
