"""Several MLPs in one set of batched matrix products, with the backward pass written out.

A small model's step is mostly overhead, which the members now share. Every operation works on
each member's numbers separately, so a member's result does not depend on who else is there.
Activations are (member, unit, sample), which keeps the long axis innermost.
"""

import torch
from torch import Tensor, nn

from early_late.config.schema import Config
from early_late.dropout.layers import random_levels, threshold_and_scale
from early_late.models.small import MLP
from early_late.training.optimizer import Optimizer, OptimizerState, decayed_names

MAX_PARAMETERS = 500_000  # larger models spend their time in the products, and want more threads
MAX_MEMBERS = 12
VECTOR = 64  # the optimizer rounds the values past its last whole vector differently


def can_stack(config: Config, model: nn.Module) -> bool:
    dropout = config.dropout
    plain = dropout.kind == "dropout" and not (dropout.include or dropout.exclude)
    return (
        type(model) is MLP
        and sum(parameter.numel() for parameter in model.parameters()) <= MAX_PARAMETERS
        and (plain or config.schedule.name == "none")
        and config.accumulation_steps == 1
        and not (config.clip_grad_norm or config.compile or config.precision == "bf16")
    )


class MLPStack:
    def __init__(self, models: list[nn.Module], config: Config, device: torch.device) -> None:
        self.models = [model.to(device) for model in models]
        self.device, self.smoothing = device, config.label_smoothing
        self.shapes = {name: p.shape for name, p in models[0].named_parameters()}
        storages, values, gradients = {}, [], []
        for name, shape in self.shapes.items():
            size = len(models) * shape.numel()
            storage = storages[name] = torch.zeros(size + -size % VECTOR, device=device)
            storage.grad = torch.zeros_like(storage)
            values.append(self._stacked(storage, name))
            gradients.append(self._stacked(storage.grad, name))
            for model, view in zip(models, values[-1], strict=True):
                parameter = model.get_parameter(name)
                parameter.data = view.copy_(parameter.data)
        self.weights, self.biases = values[::2], [bias[:, :, None] for bias in values[1::2]]
        self.weight_gradients, self.bias_gradients = gradients[::2], gradients[1::2]
        self.optimizer = Optimizer(storages, decayed_names(models[0]), config.optimizer)
        self.set_rates([0.0] * len(models))

    def _stacked(self, storage: Tensor, name: str) -> Tensor:
        shape = (len(self.models), *self.shapes[name])
        return storage[: len(self.models) * self.shapes[name].numel()].view(shape)

    def set_rates(self, rates: list[float]) -> None:
        # Masks go only over the span of members that drop. Inside it, a rate of 0 multiplies by 1.
        active = [member for member, rate in enumerate(rates) if rate > 0]
        self.dropping = slice(active[0], active[-1] + 1) if active else None
        if self.dropping:
            pairs = torch.tensor([threshold_and_scale(rate) for rate in rates[self.dropping]])
            self.thresholds, self.scales = pairs.to(self.device, non_blocking=True).T[
                ..., None, None
            ]

    def _activations(self, inputs: Tensor, dropping: slice | None) -> list[Tensor]:
        """The input of every layer, and the logits."""
        values = [inputs.flatten(1).T.expand(len(self.models), -1, -1)]
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            hidden = torch.baddbmm(bias, weight, values[-1]).relu_()
            if dropping:
                # The same numbers as the Dropout layer draws, shared by all members.
                levels = random_levels((len(inputs), hidden.shape[1]), self.device)
                levels = levels.T.contiguous().float()
                part = hidden[dropping]
                mask = torch.ge(levels, self.thresholds, out=torch.empty_like(part))
                part.mul_(mask.mul_(self.scales))
            values.append(hidden)
        return [*values, torch.baddbmm(self.biases[-1], self.weights[-1], values[-1])]

    def backward(self, inputs: Tensor, targets: Tensor, weight: float, last: bool) -> None:
        *values, logits = self._activations(inputs, self.dropping)
        classes = logits.shape[1]
        if targets.ndim == 1:
            wanted = torch.zeros_like(logits[0]).scatter_(0, targets[None], 1.0)
        else:
            wanted = targets.T
        if self.smoothing:
            wanted = wanted * (1 - self.smoothing) + self.smoothing / classes
        # The gradient of the mean cross-entropy by the logits, then by each layer's output.
        error = logits.softmax(1).sub_(wanted).div_(len(inputs))
        for layer in reversed(range(len(values))):
            torch.bmm(error, values[layer].mT, out=self.weight_gradients[layer])
            torch.sum(error, 2, out=self.bias_gradients[layer])
            if layer:
                error = torch.bmm(self.weights[layer].mT, error)
                # Nothing flows through a zero, whether ReLU or the mask made it.
                error = torch.ops.aten.threshold_backward.default(error, values[layer], 0)
                if self.dropping:
                    error[self.dropping].mul_(self.scales)

    def update(self, lr: float) -> None:
        self.optimizer.step(lr)

    def start_evaluation(self) -> None:
        pass

    def predict(self, inputs: Tensor) -> Tensor:
        return self._activations(inputs, None)[-1]

    def optimizer_state(self, member: int) -> OptimizerState:
        return {
            name: {
                slot: tensor if slot == "step" else self._stacked(tensor, name)[member]
                for slot, tensor in slots.items()
            }
            for name, slots in self.optimizer.state.items()
        }
