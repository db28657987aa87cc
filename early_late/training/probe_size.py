"""The probe's defaults: as thorough as it can be for a fifth of the run's own work.

Work is counted in forward and backward passes over one batch, and never timed, so that the same
config always measures the same.
"""

import math

from torch import nn

from early_late.config.schema import Config
from early_late.data.run_data import Data
from early_late.models.small import MLP

SHARE_OF_WORK = 0.2
EVALUATION_COST = 0.35  # of a training pass over the same examples
SIZES = ((10, 16), (10, 8), (6, 8), (4, 4), (2, 4))  # points and batches, from the default down
MAX_SAMPLE_GROWTH = 4  # where the gradient is too weak for the first sample

# For a small MLP, starting Python takes as long as thousands of passes, and the probe gets its
# share of that too. Its whole set goes in large chunks, which cost less.
SMALL_MLP_PARAMETERS = 20_000
SMALL_MLP_EXTRA_PASSES = 700
SMALL_MLP_WHOLE_SET_COST = 1 / 3


def sample_batches(probe_batches: int) -> int:
    """With a reference of this many batches, the error comes mostly from the mini-batches."""
    return 2 * probe_batches


def fill_in_probe(config: Config, data: Data, model: nn.Module) -> None:
    """Afterwards a null reference_size means a sample. Epochs and batch size must be filled in."""
    gde = config.gde
    whole_set = len(data.train) / (config.batch_size or 1)
    allowed, whole_set_cost = SHARE_OF_WORK * passes_of_training(config, data), whole_set
    if type(model) is MLP and sum(p.numel() for p in model.parameters()) <= SMALL_MLP_PARAMETERS:
        allowed += SMALL_MLP_EXTRA_PASSES
        whole_set_cost *= SMALL_MLP_WHOLE_SET_COST

    def passes(points: int, batches: int, reference: float) -> float:
        return points * (reference + 2 * batches)  # the mini-batches go with and without masks

    def passes_with_sample(points: int, batches: int) -> float:
        sample = sample_batches(batches)
        growth = (MAX_SAMPLE_GROWTH - 1) * sample  # mostly at the last point alone
        return passes(points, batches, sample) + growth

    if gde.points is None and gde.batches is None:
        affordable = (
            size
            for size in SIZES
            if min(passes(*size, whole_set_cost), passes_with_sample(*size)) <= allowed
        )
        gde.points, gde.batches = next(affordable, SIZES[-1])
    gde.points, gde.batches = gde.points or SIZES[0][0], gde.batches or SIZES[0][1]
    sample_cost = passes_with_sample(gde.points, gde.batches)
    is_cheap = passes(gde.points, gde.batches, whole_set_cost) <= max(allowed, sample_cost)
    if gde.reference_size is None and is_cheap:
        gde.reference_size = "all"


def passes_of_training(config: Config, data: Data) -> float:
    epochs, batch_size = config.epochs or 1, config.batch_size or 1
    evaluated = min(config.dataset.train_eval_size or math.inf, len(data.train))
    evaluated += len(data.held_out)
    evaluations = math.ceil(epochs / (config.eval_every or 1))
    return (epochs * len(data.train) + EVALUATION_COST * evaluations * evaluated) / batch_size


def reference_examples(config: Config, data: Data) -> int:
    """A sample may grow past this where the gradient is weak."""
    gde = config.gde
    if gde.reference_size == "all":
        return len(data.train)
    size = gde.reference_size or sample_batches(gde.batches or 0) * (config.batch_size or 1)
    return min(int(size), len(data.train))


def describe_probe(config: Config, data: Data) -> str:
    gde, size = config.gde, reference_examples(config, data)
    if size == len(data.train):
        reference = "the whole training set"
    else:
        reference = f"a sample of {size:,} examples"
    return f"GDE at {gde.points} points: {gde.batches} mini-batches against {reference}."
