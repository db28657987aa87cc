"""The stack's optimizers. Our AdamW and SGD use the fused functions behind torch.optim's classes.

The classes import the compiler, which costs each process a second, and they take twice as long over
a step on two tensors.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from early_late.config.schema import OptimizerConfig
from early_late.training.optimizer import optimizer_for, set_learning_rate

# These treat each value alone, and their state starts at zero.
ELEMENTWISE = [f"torch.optim.{name}" for name in ("Adam", "AdamW", "Adamax", "RAdam", "RMSprop")]


class FlatOptimizer:
    """For two tensors: "weight", which decays, and then "bias"."""

    def __init__(self, config: OptimizerConfig, flat: dict[str, Tensor]) -> None:
        self.config, self.flat = config, flat
        self.state = {kind: self._new_state(tensor) for kind, tensor in flat.items()}

    def step(self, lr: float) -> None:
        """The decay comes first and apart, so that one call can update both tensors."""
        config, weights = self.config, self.flat["weight"]
        values = list(self.flat.values())
        gradients = [cast(Tensor, tensor.grad) for tensor in values]
        decay = config.weight_decay or 0.0
        options: dict[str, Any] = {"lr": lr, "weight_decay": 0.0, "maximize": False, "fused": True}
        if config.name == "sgd":
            gradients[0] = gradients[0].add(weights, alpha=decay)  # the trial reads the plain one
            options |= {"momentum": config.momentum, "dampening": 0.0}
            options["nesterov"] = config.options.get("nesterov", False)
            sgd(values, gradients, self._both("momentum_buffer"), **options)
        else:
            weights.mul_(1 - lr * decay)
            options["beta1"], options["beta2"] = cast(list, config.betas)
            options |= {"eps": config.eps, "amsgrad": False}
            moments = self._both("exp_avg"), self._both("exp_avg_sq")
            adamw(values, gradients, *moments, [], self._both("step"), **options)

    def _both(self, slot: str) -> list:
        return [state.get(slot) for state in self.state.values()]

    def _new_state(self, tensor: Tensor) -> dict[str, Tensor]:
        """Under the names that torch.optim uses."""
        if self.config.name == "sgd":
            return {"momentum_buffer": torch.zeros_like(tensor)} if self.config.momentum else {}
        moments = {name: torch.zeros_like(tensor) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": torch.zeros((), device=tensor.device), **moments}


class TorchOptimizer:
    """The same through one of torch's own classes, which must be among ELEMENTWISE."""

    def __init__(self, config: OptimizerConfig, flat: dict[str, Tensor]) -> None:
        groups: list[dict] = [{"params": [tensor]} for tensor in flat.values()]
        groups[1]["weight_decay"] = 0.0
        self.optimizer = optimizer_for(config, groups)
        self.step(0.0)  # makes the state, which the stack then resets or restores
        self.state = {kind: self.optimizer.state[tensor] for kind, tensor in flat.items()}

    def step(self, lr: float) -> None:
        set_learning_rate(self.optimizer, lr)
        self.optimizer.step()


@dataclass
class IdleOptimizer:
    """Takes the place of a Trainer's optimizer. It updates nothing, and shows a state to save."""

    state: dict[nn.Parameter, dict[str, Tensor]]

    @property
    def param_groups(self) -> list[dict]:
        return [{"params": list(self.state)}]

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(enumerate(self.state.values())), "param_groups": None}

    def zero_grad(self) -> None:
        pass

    def step(self) -> None:
        pass
