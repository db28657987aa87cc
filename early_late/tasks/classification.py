"""One class for each example."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from early_late.tasks.metric import LOSS, Metric
from early_late.tasks.task import Task, tensor_of

ACCURACY = Metric("accuracy", "accuracy", higher_is_better=True, unit="%", digits=".2f")
BALANCED = Metric("balanced_accuracy", "balanced accuracy", True, unit="%", digits=".2f")
TOP_5 = Metric("top5_accuracy", "top-5 accuracy", True, unit="%", digits=".2f")
MAX_LOGITS = 1 << 22  # that the trivial predictor holds at once


class Classification(Task):
    metrics = (ACCURACY, BALANCED, TOP_5, LOSS)
    kind = "classification"
    trivial_predictor = "majority class"

    def __init__(
        self,
        class_counts: list[int],
        metric: str | None = None,
        label_smoothing: float = 0.0,
        class_weights: str | list[float] | None = None,
    ) -> None:
        self.classes, self.metric, self.label_smoothing = len(class_counts), metric, label_smoothing
        self.weights = _class_weights(class_weights, class_counts)
        if metric == TOP_5.name and self.classes <= 5:
            raise ValueError(f"With {self.classes} classes, {metric} is always 100%. Use accuracy.")

    def loss(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Any]:
        """Targets are class numbers or, after mixup, a share for each class."""
        if self.weights is not None:
            self.weights = self.weights.to(targets.device)
        total = cross_entropy(
            tensor_of(outputs),
            targets,
            self.weights,
            reduction="sum",
            label_smoothing=self.label_smoothing,
        )
        if self.weights is None:
            return total, len(targets)
        return total, (self.weights[targets] if targets.ndim == 1 else targets @ self.weights).sum()

    def scores(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        # Transposed to (1, class, example), which is much faster when there are few classes.
        logits = tensor_of(outputs).T.contiguous()[None]
        scores = {
            "loss": cross_entropy(logits, targets[None], reduction="none")[0],
            "accuracy": 100 * (logits[0].max(0).indices == targets).float(),  # argmax is slower
            "class": targets,
        }
        if self.metric == TOP_5.name:
            scores[TOP_5.name] = 100 * (logits[0].topk(5, dim=0).indices == targets).any(0).float()
        return scores

    def weigh(self, scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self.metric != BALANCED.name:
            return scores
        _, class_of, sizes = np.unique(scores["class"], return_inverse=True, return_counts=True)
        return scores | {BALANCED.name: scores["accuracy"] * sizes.mean() / sizes[class_of]}

    def trivial_scores(self, train_targets: Tensor, test_targets: Tensor) -> dict[str, float]:
        # Half a count more, so that a class that training never saw has a finite loss.
        logits = (train_targets.bincount(minlength=self.classes) + 0.5).log()
        parts = test_targets.split(1 + MAX_LOGITS // self.classes)
        scores = [self.scores(logits.expand(len(part), -1), part) for part in parts]
        return self.means({name: torch.cat([part[name] for part in scores]) for name in scores[0]})

    def check_outputs(self, outputs: Any, targets: Tensor) -> None:
        shape, needed = tuple(tensor_of(outputs).shape), (len(targets), self.classes)
        if shape != needed:
            raise ValueError(
                f"gives outputs of shape {shape}, and {needed} are needed: one logit a class. "
                "A `num_classes` argument gets the number from the dataset."
            )


def _class_weights(wanted: str | list[float] | None, counts: list[int]) -> Tensor | None:
    if wanted is None:
        return None
    if wanted == "balanced":
        return sum(counts) / len(counts) / torch.tensor(counts).clamp(min=1)
    is_list = isinstance(wanted, list) and len(wanted) == len(counts)
    if not (is_list and all(isinstance(w, int | float) and 0 < w < np.inf for w in wanted)):
        raise ValueError(
            f"task.class_weights must be `balanced`, or {len(counts)} numbers above 0, one a class."
        )
    return torch.tensor(wanted, dtype=torch.float32)
