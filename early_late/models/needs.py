"""What a user's model needs of its data: its own pad id, and targets that its outputs can reach."""

import torch
from torch import nn

from early_late.config.schema import Config
from early_late.data.run_data import Data
from early_late.models.setup import called_layers, model_of
from early_late.models.trial import trial_batch, wake
from early_late.models.weights import outputs_of

HUGE = 1e4  # a factor on the head that drives any squashing function after it to its limits


def fill_in_needs(config: Config, data: Data) -> list[str]:
    """Set dataset.pad_id and dataset.scale_targets where the defaults would not do. Gives notes."""
    dataset, task = config.dataset, data.source.task
    if config.model["_target_"].startswith("early_late."):
        return []
    if dataset.pad_id is None and data.source.is_ragged and task != "language":
        dataset.pad_id = _pad_id(model_of(config, data)) or None
    if dataset.scale_targets is None and task == "regression" and _is_bounded(config, data):
        dataset.scale_targets = False
        return ["The model's outputs are bounded, so the targets are not standardised."]
    return []


def _pad_id(model: nn.Module) -> int | None:
    embeddings = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    of_embedding = embeddings[0].padding_idx if embeddings else None
    return getattr(getattr(model, "config", None), "pad_token_id", of_embedding)


@torch.no_grad()
def _is_bounded(config: Config, data: Data) -> bool:
    """Whether the outputs can reach the targets as they are, but not once they are standardised."""
    model, inputs = model_of(config, data).eval(), trial_batch(config, data)[0]
    wake(model)
    layers = called_layers(model, inputs)
    head = list(model.get_submodule(layers[-1]).parameters()) if layers else []
    before, outputs = [parameter.clone() for parameter in head], []
    for factor in (HUGE, -HUGE, 1):  # the last puts the weights back
        for parameter, value in zip(head, before, strict=True):
            parameter.copy_(factor * value)
        outputs.append(outputs_of(model, inputs))
    low, high = (float(limit) for limit in torch.cat(outputs).aminmax())
    margin = 0.01 * min(high - low, 1)
    raw, scaled = torch.from_numpy(data.train.known_targets()), data.targets[0]
    raw_fits, scaled_fits = (
        low - margin <= t.min() and t.max() <= high + margin for t in (raw, scaled)
    )
    return bool(raw_fits and not scaled_fits)
