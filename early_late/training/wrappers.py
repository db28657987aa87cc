"""Mixed precision, DDP and torch.compile. Without them, each function here changes nothing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import nn

from early_late.config.schema import Config
from early_late.data.run_data import Data
from early_late.models.build import call
from early_late.training.ranks import Ranks


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, bf16: bool, device: torch.device) -> None:
        super().__init__()
        self.model, self.bf16, self.device_type = model, bf16, device.type

    def forward(self, inputs: Any) -> Any:
        with torch.autocast(self.device_type, torch.bfloat16) if self.bf16 else nullcontext():
            return call(self.model, inputs)


def for_prediction(model: nn.Module, precision: str, data: Data, device: torch.device) -> nn.Module:
    """The model in the run's precision, and such that it takes a dict of inputs too."""
    bf16 = precision == "bf16"
    return _Calling(model, bf16, device) if bf16 or isinstance(data.example[0], dict) else model


def for_training(model: nn.Module, config: Config, ranks: Ranks) -> nn.Module:
    if ranks.size > 1:
        ours = config.model["_target_"].startswith("early_late.")
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=not ours)
    return cast(nn.Module, torch.compile(model)) if config.compile else model


def syncing_gradients(model: Any, sync: bool) -> AbstractContextManager:
    """DDP need only average the gradients after the last piece of a batch."""
    return nullcontext() if sync or not hasattr(model, "no_sync") else model.no_sync()
