"""Does the model fit the data and the task?"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from early_late.base.errors import UserError, as_user_error
from early_late.base.randomness import seeded
from early_late.config.schema import Config
from early_late.data.run_data import Data
from early_late.data.splits import Inputs
from early_late.models.build import call, label_of
from early_late.tasks.task import Task, tensor_of


def trial_batch(config: Config, data: Data) -> tuple[Inputs, Tensor]:
    """Two examples, which BatchNorm needs, unless training itself will get only one."""
    examples = min(2, (config.batch_size or 2) // config.accumulation_steps)
    return tree_map(lambda tensor: tensor[:examples].clone(), data.example)


def explaining_failures(config: Config, data: Data) -> AbstractContextManager:
    batch = _described(trial_batch(config, data)[0])
    return as_user_error(f"{label_of(config.model)} fails on a batch of {batch}", _hint(data))


def check_fit(config: Config, data: Data, task: Task, model: nn.Module) -> str:
    """Returns a note on the model's size."""
    label = label_of(config.model)
    inputs, targets = trial_batch(config, data)
    with explaining_failures(config, data), torch.no_grad():
        outputs = call(model, inputs)
    try:
        task.check_outputs(outputs, targets)
    except ValueError as error:
        raise UserError(f"{label} {error}") from error
    parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
    if not parameters:
        raise UserError(f"{label} has no parameters to train.")
    if data.source.task == "language":
        _check_causal(label, model, inputs)
    return f"{label}: {parameters:,} parameters."


@torch.no_grad()
def _check_causal(label: str, model: nn.Module, inputs: Inputs) -> None:
    """A model that sees the next token would score a loss near zero, and have learned nothing."""
    ids = (
        inputs.get("input_ids", next(iter(inputs.values()))) if isinstance(inputs, dict) else inputs
    )
    others = torch.cat([ids[:, :1], (ids[:, 1:] - 1).abs()], dim=1)  # the same first token
    first_logits = []
    for tokens in (ids, others):
        batch: Inputs = tokens
        if isinstance(inputs, dict):
            batch = {key: tokens if value is ids else value for key, value in inputs.items()}
            if "attention_mask" in batch:
                batch["attention_mask"] = torch.ones_like(batch["attention_mask"])
        with seeded(0):
            first_logits.append(tensor_of(call(model.eval(), batch))[:, 0])
    model.train()
    if not torch.allclose(first_logits[0], first_logits[1], atol=1e-5, rtol=1e-4):
        raise UserError(f"{label} looks at later tokens. task=language needs a causal model.")


def _described(inputs: Inputs) -> str:
    if isinstance(inputs, dict):
        return ", ".join(f"{key}={_described(value)}" for key, value in inputs.items())
    return f"{str(inputs.dtype).removeprefix('torch.')} {tuple(inputs.shape)}"


def _hint(data: Data) -> str:
    inputs, _ = data.example
    if data.source.task == "language":
        return f"\nThe ids go up to {data.source.vocab_size - 1}. model=gpt_micro takes any."
    if isinstance(inputs, dict):
        return "\nEach entry of an item goes to forward() by its name. Remove those that it lacks."
    if inputs.ndim == 4 and inputs.shape[3] < inputs.shape[1] == inputs.shape[2]:
        return "\nChannels must come before height and width."
    return (
        "" if inputs.is_floating_point() else "\nIntegers stay integers: store numbers as floats."
    )
