"""Which task a set of targets suits, and their form for it."""

import numpy as np

from early_late.base.errors import UserError

PADDING = -100  # a language target that counts for nothing, as in Transformers
MAX_CLASSES = 100_000


def suitable_task(targets: np.ndarray) -> str:
    """Classification or regression, where the targets leave no doubt."""
    if targets.dtype.kind in "US" or is_one_hot(targets):
        return "classification"
    is_float = targets.dtype.kind == "f"
    if is_float and ((targets % 1 != 0).any() or len(np.unique(targets)) > 100):
        return "regression"
    is_one_each = targets.size == len(targets)
    if not is_float and is_one_each and look_like_classes(*np.unique(targets, return_counts=True)):
        return "classification"
    raise UserError(
        f"The targets are whole numbers in a shape of {targets.shape}, which leaves the task open. "
        "Add task=regression or, for one class an example, task=classification."
    )


def look_like_classes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Many classes are numbered without gaps and of like size. Ages and counts are not."""
    has_no_gaps = np.ptp(values.astype(float)) == len(values) - 1
    return len(values) <= 20 or bool(has_no_gaps and counts.min() > max(1, counts.max() / 5))


def is_one_hot(targets: np.ndarray) -> bool:
    if targets.ndim != 2 or targets.shape[1] < 2 or targets.dtype.kind in "US":
        return False
    return bool(np.isin(targets, (0, 1)).all() and (targets.sum(1) == 1).all())


def one_label_each(targets: np.ndarray) -> np.ndarray:
    if is_one_hot(targets):
        return targets.argmax(1)
    if targets.size != len(targets) or (targets.dtype.kind == "f" and (targets % 1 != 0).any()):
        raise UserError(
            f"Classification needs one class an example, and the targets are {targets.dtype} in a "
            f"shape of {targets.shape}. If they are amounts, use task=regression."
        )
    return targets.reshape(-1)


def as_numbers(targets: np.ndarray) -> np.ndarray:
    if targets.dtype.kind in "US":
        raise UserError("task=regression needs numbers as targets, and these are text.")
    return targets if targets.dtype == np.float32 else targets.astype(np.float64)


def next_tokens(labels: np.ndarray) -> np.ndarray:
    """For each position, the label of the one after it."""
    targets = np.full(labels.shape, PADDING, np.int64)
    targets[..., :-1] = labels[..., 1:]
    return targets
