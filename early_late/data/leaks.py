"""Look for what would leak from training into a held-out split, beyond exact copies.

A run that has begun keeps its split, so all of this applies to new runs only.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from early_late.base.errors import UserError
from early_late.data.splits import Source, Split

SAMPLE = 300  # examples, or pairs of them
FEWEST = 40  # of those, to judge by
CLOSE = 1 / 2  # of the median distance between examples that are no neighbours
MORE_CLOSE_PAIRS = 1 / 3  # as a share of all pairs: so many more make neighbours alike
# An example has twins if, among its nearest, one distance is so many times the one before.
NEAREST, JUMP = 30, 4
SHARE_WITH_TWINS = 1 / 2  # honest data has up to a third, with a single numeric column
RUN_LENGTH = 8  # so many values in a row are not shared by chance
BLOCKS = 30  # that held-out data in a fixed order is cut into, for intervals


def vetted(source: Source) -> Source:
    """Refuse data that we cannot split safely, and hold out a language model's data at its end."""
    config, train, splits = source.splitting, source.train, source.splits
    if source.objections:
        raise UserError(source.objections[0])
    if config is None:
        return source
    for name, split in splits.items():
        if split is not train and not config.allow_copies and _is_same_set(split, train):
            raise UserError(f"The {name} split is the training split. Hold out other examples.")
    we_split = len(splits) == 1 or (config.evaluate_on == "validation" and len(splits) == 2)
    if not we_split or config.split not in (None, "ordered"):
        return source
    if config.split == "ordered" or source.task == "language":
        return replace(source, splitting=replace(config, split="ordered"), leaves_gap=True)
    if danger := _danger_of_random_split(train):
        raise UserError(
            f"{danger}, and a random split may leak.\nGive held-out splits of your own, or add "
            "dataset.split=ordered for a series in time, dataset.split=group for several examples "
            "of one subject (in a table, with dataset.group=COLUMN), or dataset.split=random if "
            "the examples are independent."
        )
    return source


def _danger_of_random_split(train: Split) -> str | None:
    if train.draws_random or train.is_sampled:
        return "This dataset has random transforms or is too large, so we cannot look for copies"
    if (values := train.points()) is None:
        return None
    centred = torch.from_numpy(values - values.mean(0))
    points = (centred / centred.std(0)).nan_to_num(0, 0, 0)
    if _neighbours_are_alike(train, points):
        return "Neighbouring examples are far more alike than others"
    if _share_with_twins(points) > SHARE_WITH_TWINS:
        return "Most examples have a near twin, such as a repeated subject or a converted photo"
    return None


def overlap_of(examples: Split) -> int:
    """How many of the following examples share a part of one, as windows of a series do."""
    if len(examples) < 3 or examples.values(0) is None:
        return 0
    rng = np.random.default_rng(0)
    shifts = []
    for index in rng.integers(len(examples) - 1, size=FEWEST).tolist():
        indices = index, index + 1, (index + len(examples) // 2) % len(examples)
        own, following, far = (_runs_in(examples, index) for index in indices)
        new = len(following - own)
        if 0 < new < len(following) and len(following & own) > 2 * len(far & own):
            shifts.append(len(examples.values(index)) / new)  # type: ignore[arg-type]
    return math.ceil(np.median(shifts)) if len(shifts) > FEWEST / 2 else 0


def in_blocks(examples: int, overlap: int) -> np.ndarray:
    """A label for each example of a series. Those with different labels count as independent."""
    blocks = min(BLOCKS, examples // max(1, overlap))
    return np.arange(examples) * blocks // examples


def _share_with_twins(points: Tensor) -> float:
    points = points.unique(dim=0)
    if len(points) < 2 * NEAREST:
        return 0.0
    chosen = points[np.random.default_rng(0).permutation(len(points))[:SAMPLE].tolist()]
    has_twins = []
    for part in chosen.split(max(1, (1 << 24) // len(points))):
        # The nearest is the example itself.
        distances = torch.cdist(part, points).topk(NEAREST + 1, largest=False).values[:, 1:]
        has_twins.append((distances[:, 1:] > JUMP * distances[:, :-1]).any(1))
    return torch.cat(has_twins).float().mean().item()


def _neighbours_are_alike(examples: Split, points: Tensor) -> bool:
    """Whether examples are far closer to the next one than to others with the same target."""
    targets = examples.known_targets().reshape(len(points), -1)[:, 0]
    rng = np.random.default_rng(0)
    distances = []
    for order in (np.arange(len(targets)), np.lexsort((rng.random(len(targets)), targets))):
        pairs = np.stack([order[:-1], order[1:]], axis=1)
        if examples.classes:
            pairs = pairs[targets[pairs[:, 0]] == targets[pairs[:, 1]]]
        first, second = torch.from_numpy(rng.permutation(pairs)[:SAMPLE]).T
        lengths = (points[first] - points[second]).norm(dim=1)
        distances.append(lengths[lengths > 0])  # copies are another matter
    if min(map(len, distances)) < FEWEST:
        return False
    close = CLOSE * distances[1].median()
    neighbours, others = ((lengths <= close).float().mean() for lengths in distances)
    return bool(neighbours - others > MORE_CLOSE_PAIRS)


def _runs_in(examples: Split, index: int) -> set[bytes]:
    values = np.asarray(examples.values(index))
    length = max(1, min(RUN_LENGTH, len(values) // 2))
    return {run.tobytes() for run in np.lib.stride_tricks.sliding_window_view(values, length)}


def _is_same_set(first: Split, second: Split) -> bool:
    """Also in another order. Where columns have few values, no search for copies would show it."""
    if len(first) != len(second):
        return False
    one, other = first.points(), second.points()
    if one is None or other is None or math.prod(first.shape) > one.shape[1]:  # not whole inputs
        return first.fingerprint() == second.fingerprint()
    return sorted(map(bytes, one)) == sorted(map(bytes, other))
