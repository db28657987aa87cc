"""Several MLPs in one set of batched matrix products, with the backward pass written out.

A small model's step is mostly overhead, which the members share. No operation mixes their numbers.
Activations are (member, unit, example), which keeps the long axis innermost. stacking.py decides
when this is used.
"""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from early_late.base.randomness import Stream, derive, seed_torch
from early_late.data.splits import send
from early_late.dropout.layers import random_levels, threshold_and_scale
from early_late.fast.flat_optimizer import FlatOptimizer, IdleOptimizer
from early_late.fast.kernels import onednn_products
from early_late.training.batches import Batch, Loader
from early_late.training.evaluation import evaluation_sets, joined
from early_late.training.history import Evaluation
from early_late.training.trainer import Trainer

VECTOR = 64  # the optimizer rounds the values past its last whole vector differently
PRODUCT_SIZE = 512  # examples in one product of an evaluation, so that it stays in the cache
SCORING_SIZE = 4 * PRODUCT_SIZE  # examples that the task scores at once
PROBE_SIZE = 2048


class MLPStack:
    """Stands in for a Trainer in the loop. Its members differ only in their drop rates.

    Each member's parameters, gradients and optimizer state are views of the stack's, so that
    probes and checkpoints work on a member as on any other Trainer.
    """

    def __init__(self, members: list[Trainer], library: str) -> None:
        self.members, self.use_onednn = members, library == "onednn"
        first = members[0]
        self.run, self.loader, self.step = first.run, first.loader, first.step
        self.history, self.device = first.history, first.ranks.device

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
        self.optimizer = FlatOptimizer(self.run.config.optimizer, self.flat)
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
        self._draw_masks([member.run.rate_at(self.step) for member in self.members], len(inputs))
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
        rows, smoothing = inputs.flatten(1), self.run.config.label_smoothing
        with self.choosing_library():
            *hidden, logits = self._activations(rows, training=True)
            if targets.ndim == 1:
                wanted = torch.zeros_like(logits[0]).scatter_(0, targets[None], 1.0)
            else:
                wanted = targets.T
            if smoothing:
                wanted = wanted * (1 - smoothing) + smoothing / len(wanted)
            # The gradient of the mean cross-entropy by the logits, then by each layer's output.
            error = logits.softmax(1).sub_(wanted).div_(len(rows))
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
        parts = inputs.flatten(1).split(PRODUCT_SIZE)
        logits = inputs.new_empty(*self.weights[-1].shape[:2], len(inputs))
        with self.choosing_library():
            for rows, columns in zip(parts, logits.split(PRODUCT_SIZE, dim=2), strict=True):
                columns.copy_(self._activations(rows, training=False)[-1])
        return logits

    def _evaluate(self) -> list[Evaluation]:
        evaluations: list[Evaluation] = [{} for _ in self.members]
        for name, (split, indices) in evaluation_sets(self.loader).items():
            chunks = self.loader.chunks(indices, _scoring_size(self.loader))
            by_chunk = [
                [self.run.task.scores(logits.T, y) for logits in self.predict(cast(Tensor, x))]
                for x, y in self.loader.plain(split, chunks)
            ]
            for evaluation, scores in zip(evaluations, zip(*by_chunk, strict=True), strict=True):
                evaluation[name] = joined(list(scores), chunks, self.loader)
        return evaluations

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
        """From the numbers that the Dropout layers would draw, which all members share."""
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
        seed_torch(derive(self.run.config.seed, Stream.MASKS, self.step, 0, 0), self.device)
        if self.device.type == "cpu" and examples * units % 4 == 0:  # then one draw gives the same
            levels = random_levels((layers, examples, units), self.device)
        else:
            levels = torch.stack(
                [random_levels((examples, units), self.device) for _ in range(layers)]
            )
        self.levels = levels.mT.to(torch.float32, memory_format=torch.contiguous_format)

    def _scratch(self, slot: int, units: int, examples: int) -> Tensor:
        """Reused memory: tensors of this size would be mapped and zeroed anew at every step."""
        key = slot, units, examples
        if key not in self.scratch:
            self.scratch[key] = torch.empty(len(self.members), units, examples, device=self.device)
        return self.scratch[key]

    def _activations(self, rows: Tensor, training: bool) -> list[Tensor]:
        """The output of every layer. Outside training only the last is valid: they take turns."""
        outputs: list[Tensor] = []
        examples = len(rows)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            output = self._scratch(layer if training else layer % 2, weight.shape[1], examples)
            if layer == 0:
                self._times_shared(weight, rows.T, output)
            else:
                outputs[-1].relu_()
                if training and self.dropping:
                    self._drop(outputs[-1][self.dropping], self.levels[layer - 1])
                torch.bmm(weight, outputs[-1], out=output)
            outputs.append(output.add_(bias))
        return outputs

    def _drop(self, hidden: Tensor, levels: Tensor) -> None:
        mask = torch.ge(levels, self.thresholds, out=torch.empty_like(hidden))
        hidden.mul_(mask.mul_(self.scales))

    def _times_shared(self, stacked: Tensor, shared: Tensor, out: Tensor) -> None:
        # One tall product pays in oneDNN. Other libraries gain little from it, and more often
        # round it differently from a lone member's.
        if self.use_onednn:
            torch.mm(stacked.flatten(0, 1), shared, out=out.flatten(0, 1))
        else:
            torch.bmm(stacked, shared.expand(len(stacked), -1, -1), out=out)

    def choosing_library(self) -> AbstractContextManager:
        return onednn_products() if self.use_onednn else nullcontext()


def evaluation_sizes(loader: Loader) -> set[int]:
    """The numbers of examples in the products of an evaluation."""
    sizes: set[int] = set()
    for _, indices in evaluation_sets(loader).values():
        for chunk in loader.chunks(indices, _scoring_size(loader)):
            sizes.update(map(len, torch.from_numpy(chunk).split(PRODUCT_SIZE)))
    return sizes


def _scoring_size(loader: Loader) -> int:
    train = loader.data.train
    is_large = max(len(train.classes), torch.Size(train.shape).numel()) > 1000
    return PRODUCT_SIZE if is_large else SCORING_SIZE
