"""The task's metrics with dropout off and no augmentation, so that arms compare."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from early_late.base.randomness import Stream, derive, generator, seed_all
from early_late.data.splits import Split
from early_late.dropout.sites import nothing_dropped
from early_late.training.batches import Loader
from early_late.training.history import Evaluation, Scores


@torch.no_grad()
def evaluate(
    model: nn.Module, loader: Loader, splits: Collection[str] = ("train", "test")
) -> Evaluation:
    run, ranks = loader.run, loader.ranks
    ranks.copy_from_first(model.buffers())  # each rank has BatchNorm statistics of its own
    seed_all(derive(run.config.seed, Stream.EVALUATION), ranks.device)  # some models draw even now
    sets, evaluation = evaluation_sets(loader), {}
    model.eval()
    with nothing_dropped(model):  # F.dropout(x, self.rate) ignores eval mode
        for name in splits:
            split, indices = sets[name]
            chunks = loader.chunks(indices, loader.evaluation_size or run.micro_batch_size)
            scores = [run.task.scores(model(x), y) for x, y in loader.plain(split, chunks)]
            evaluation[name] = _joined(scores, chunks, loader)
    model.train()
    return evaluation


def evaluation_sets(loader: Loader) -> dict[str, tuple[Split, np.ndarray]]:
    """The training examples to measure, and the held-out ones."""
    data, dataset = loader.data, loader.run.config.dataset
    chosen = np.arange(len(data.train))
    if dataset.train_eval_size:
        shuffled = generator(dataset.split_seed, Stream.SUBSET).permutation(chosen)
        chosen = np.sort(shuffled[: max(dataset.train_eval_size, loader.ranks.size)])
    return {"train": (data.train, chosen), "test": (data.held_out, np.arange(len(data.held_out)))}


def _joined(scores: list[dict[str, Tensor]], chunks: list[np.ndarray], loader: Loader) -> Scores:
    """The scores of all chunks and all ranks, in the order of the examples."""
    whole = {name: torch.cat([chunk[name] for chunk in scores]).cpu().numpy() for name in scores[0]}
    if loader.ranks.size > 1:
        indices = np.concatenate([loader.ranks.share(chunk) for chunk in chunks])
        order = np.concatenate(loader.ranks.gather(indices)).argsort()
        whole = {name: np.concatenate(loader.ranks.gather(whole[name]))[order] for name in whole}
    return loader.run.task.weigh(whole)
