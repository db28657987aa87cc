"""What the trainer, the probe and the reports ask of a task."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from early_late.tasks.metric import Metric


class Task(ABC):
    # Those that task.metric may name. The first is the default, and LOSS must be among them.
    metrics: tuple[Metric, ...]
    # How targets are read: classification, regression or language. Empty: the data decides.
    kind = ""
    trivial_predictor = ""  # its name, if trivial_scores gives any

    @abstractmethod
    def loss(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Any]:
        """The training loss of a batch, as its sum and the count that would make that a mean.

        Sums and counts add up rightly over micro-batches, over ranks and in the probe.
        """

    @abstractmethod
    def scores(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        """One value for each example, by metric."""

    def weigh(self, scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Given the scores of a whole split, scale them so that each metric is their mean."""
        return scores

    def means(self, scores: dict[str, Tensor]) -> dict[str, float]:
        weighed = self.weigh({name: values.numpy() for name, values in scores.items()})
        return {name: float(values.mean(dtype=float)) for name, values in weighed.items()}

    def trivial_scores(self, train_targets: Tensor, test_targets: Tensor) -> dict[str, float]:
        """The metrics of the best prediction that ignores the inputs."""
        return {}

    def check_outputs(self, outputs: Any, targets: Tensor) -> None:  # noqa: B027
        """Raise ValueError if a model's outputs do not suit these targets."""


def tensor_of(outputs: Any) -> Tensor:
    """A model's predictions in float32. Many models return them beside other things."""
    if hasattr(outputs, "logits"):
        outputs = outputs.logits
    elif isinstance(outputs, tuple):
        outputs = outputs[0]
    if not isinstance(outputs, Tensor):
        raise ValueError(
            f"gives a {type(outputs).__name__}. Return a tensor: alone, first in a tuple, or as "
            ".logits."
        )
    return outputs.float()
