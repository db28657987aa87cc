"""torch's fused AdamW and SGD, with their state by parameter name.

The classes in torch.optim import the compiler, which costs each process about two seconds.
"""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from early_late.config.schema import OptimizerConfig

OptimizerState = dict[str, dict[str, Tensor]]
EMBEDDINGS = ("pos_embed", "cls_token", "class_token", "relative_position_bias_table")


def decayed_names(model: nn.Module) -> set[str]:
    """All but 1-D parameters, position embeddings and tables, and the class token."""
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and not any(word in name for word in EMBEDDINGS)
    }


class Optimizer:
    def __init__(
        self, parameters: dict[str, Tensor], decayed: set[str], config: OptimizerConfig
    ) -> None:
        self.parameters, self.decayed, self.config = parameters, decayed, config
        self.state: OptimizerState = {name: self._new_state(p) for name, p in parameters.items()}

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if self.config.name == "sgd":
            return {"momentum": torch.zeros_like(parameter)} if self.config.momentum else {}
        return {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }

    @torch.no_grad()
    def step(self, lr: float) -> None:
        active = [name for name, p in self.parameters.items() if p.grad is not None]
        self._update(
            [name for name in active if name in self.decayed], lr, self.config.weight_decay
        )
        self._update([name for name in active if name not in self.decayed], lr, 0.0)

    def _update(self, names: list[str], lr: float, decay: float) -> None:
        parameters = [self.parameters[name] for name in names]
        gradients = [p.grad.to_dense() for p in parameters if p.grad is not None]
        shared: dict = {"lr": lr, "weight_decay": decay, "maximize": False, "fused": True}
        if self.config.name == "sgd":
            momenta = [self.state[name].get("momentum") for name in names]
            shared |= {"momentum": self.config.momentum, "dampening": 0.0, "nesterov": False}
            sgd(parameters, gradients, momenta, **shared)
            return
        means, squares, steps = (
            [self.state[name][slot] for name in names] for slot in ("exp_avg", "exp_avg_sq", "step")
        )
        beta1, beta2 = self.config.betas
        shared |= {"beta1": beta1, "beta2": beta2, "eps": 1e-8, "amsgrad": False}
        adamw(parameters, gradients, means, squares, [], steps, **shared)
