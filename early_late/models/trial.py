"""One trial of a model before training: does it fit, and can its runs be compared and resumed?"""

import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from early_late.base.errors import UserError, as_user_error
from early_late.base.randomness import seeded
from early_late.config.schema import Config, ScheduleConfig
from early_late.data.run_data import Data
from early_late.data.splits import Inputs
from early_late.dropout.check import DROPPING, DropoutCheck, Recording
from early_late.dropout.sites import Site, find_sites
from early_late.models.build import call, label_of
from early_late.models.setup import model_of, set_up_model
from early_late.models.weights import copied, load_state, outputs_of, sample_outputs, state_of
from early_late.tasks.task import Task

TRIAL_RATE = 0.5
LONG_RUN = 100_000  # steps, to which a counter is moved on to see whether it matters
START_VALUES = 12  # kept of the outputs in each mode
HEAD_ONLY = "That is only the head's dropout, which the paper never uses."


def trial_batch(config: Config, data: Data) -> tuple[Inputs, Tensor]:
    """Two examples, which BatchNorm needs, unless training itself will get only one."""
    examples = min(2, (config.batch_size or 2) // config.accumulation_steps)
    return tree_map(lambda tensor: tensor[:examples].clone(), data.example)


def explaining_failures(config: Config, data: Data) -> AbstractContextManager:
    batch = tree_map(lambda x: f"{x.dtype} {tuple(x.shape)}", trial_batch(config, data)[0])
    opening = f"{label_of(config.model)} fails on a batch of {batch}"
    return as_user_error(opening, "\nChange the model, or store numbers as floats, channels first.")


def check_fit(config: Config, data: Data, task: Task, model: nn.Module) -> Any:
    """Refuse a model whose outputs do not suit the task. Returns those outputs."""
    inputs, targets = trial_batch(config, data)
    outputs = call(model, inputs)
    try:
        task.check_outputs(outputs, targets)
    except ValueError as error:
        raise UserError(f"{label_of(config.model)} {error}") from error
    return outputs


def try_model(config: Config, data: Data, task: Task, notes: list[str]) -> nn.Module:
    """Refuse a model that fails the trial. Returns the used model, and adds to `notes`."""
    label, inputs = label_of(config.model), trial_batch(config, data)[0]
    model, sites = set_up_model(config, data, notes)
    if not (parameters := sum(p.numel() for p in model.parameters() if p.requires_grad)):
        raise UserError(f"{label} has no parameters to train.")
    twin, _ = set_up_model(config, data)
    as_built = copied(dict(twin.named_buffers()) | model.state_dict())
    _check_no_further_loss(label, check_fit(config, data, task, model))
    _imitate_training(model, inputs)  # which must leave the twin as it was
    if not _are_equal(dict(twin.named_buffers()) | twin.state_dict(), as_built):
        raise UserError(
            f"Two builds of {label} from one seed differ or share weights, so its runs would not "
            "compare.\nMake or copy.deepcopy the layers inside the function or class that builds "
            "it, and draw from the global generators."
        )
    _check_state(label, model, twin, inputs)
    if isinstance(inputs, dict):
        _check_entries_are_used(label, model, inputs)
    if data.source.task == "language":
        _check_causal(label, model, inputs)
    notes += [f"{label}: {parameters:,} parameters.", *_check_dropout(config, model, sites, inputs)]
    return model


def start_of(config: Config, data: Data) -> list[float]:
    """What the model gives for the first examples, as built from seed 0 and without dropout.

    This shows what no hash of code can, such as a file that the model reads.
    """
    model = model_of(replace(config, seed=0, schedule=ScheduleConfig("none")), data)
    wake(model)
    inputs, _ = trial_batch(config, data)
    in_evaluation = sample_outputs(model.eval(), inputs, START_VALUES)
    model.train()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()  # on two examples, it would blow up rounding errors
    values = torch.cat([in_evaluation, sample_outputs(model, inputs, START_VALUES)])
    return [float(f"{value:.5g}") for value in values.nan_to_num(0, 0, 0).tolist()]


@torch.no_grad()
def wake(model: nn.Module) -> None:
    """Give values to weights that start at zero, since they hide the layers behind them."""
    with seeded(0):
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.any():
                parameter.normal_(std=0.1)


@torch.no_grad()
def _imitate_training(model: nn.Module, inputs: Inputs) -> None:
    """Change the weights, make a pass, and move on whatever counts the passes."""
    wake(model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.atleast_1d(parameter)[..., ::3].add_(0.01)
    before = {module: dict(vars(module)) for module in model.modules()}
    outputs_of(model, inputs)
    for module, attributes in before.items():
        for name, old in attributes.items():
            new = vars(module).get(name)
            if type(old) is int and type(new) is int:
                vars(module)[name] = new + LONG_RUN * (new - old)


def _are_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        value.shape == second[name].shape and torch.allclose(value, second[name], equal_nan=True)
        for name, value in first.items()
        if torch.is_tensor(value) and not value.is_sparse
    )


def _check_state(label: str, model: nn.Module, twin: nn.Module, inputs: Inputs) -> None:
    """A new model must take over from a used one, as it does when a run resumes."""
    opening = f"A trained {label} does not load into a new one"
    with as_user_error(opening, "\nMake all parameters in __init__."):
        if late := dict(model.named_parameters()).keys() - dict(twin.named_parameters()).keys():
            raise ValueError(f"it makes {min(late)} as it runs.")
        load_state(twin, state_of(model))
    for training in (True, False):
        ours, theirs = (outputs_of(each.train(training), inputs) for each in (model, twin))
        if not (ours - theirs).nan_to_num().norm() <= 1e-5 * ours.nan_to_num().norm():
            raise UserError(
                f"{label} keeps state outside its state_dict, which measuring and resuming would "
                "change.\nKeep counters and averages in register_buffer, and draw from the global "
                "generator."
            )
    model.train()


def _check_no_further_loss(label: str, outputs: Any) -> None:
    """Beside the predictions, a single number that has a gradient is a loss."""
    others = dict(outputs) if isinstance(outputs, Mapping) else {}
    if isinstance(outputs, tuple):
        others = {f"item {index}": item for index, item in enumerate(outputs[1:], start=1)}
    others.pop("logits", None)
    for name, value in others.items():
        tensors = filter(torch.is_tensor, tree_leaves(value))
        if any(tensor.numel() == 1 and tensor.requires_grad for tensor in tensors):
            raise UserError(
                f"{label} also returns a loss ({name}), which training would leave out.\nTurn that "
                "off, or keep your own training loop (docs/own-loop.md)."
            )


def _check_entries_are_used(label: str, model: nn.Module, inputs: dict[str, Tensor]) -> None:
    """A forward() with **kwargs may swallow an entry of the items."""
    for key in inputs.keys() - inspect.signature(model.forward).parameters.keys():
        try:
            without_it = outputs_of(model, {name: inputs[name] for name in inputs if name != key})
        except Exception:  # it may fail in any way, since it needs that entry
            continue
        if torch.equal(without_it, outputs_of(model, inputs)):
            raise UserError(
                f"{label} ignores the items' {key}. Remove it. To leave tokens out of the loss, "
                "give them the label -100."
            )


def _check_causal(label: str, model: nn.Module, inputs: Inputs) -> None:
    """A model that sees the next token would score a loss near zero, and have learned nothing."""
    batch = tree_map(torch.clone, inputs)
    entries = batch if isinstance(batch, dict) else {"input_ids": batch}
    if "attention_mask" in entries:
        entries["attention_mask"].fill_(1)
    ids = entries.get("input_ids", next(iter(entries.values())))
    before = outputs_of(model.eval(), batch)[:, 0]
    ids[:, 1:] = (ids[:, 1:] - 1).abs()  # all tokens but the first
    if not torch.allclose(before, outputs_of(model, batch)[:, 0], atol=1e-5, rtol=1e-4):
        raise UserError(f"{label} looks at later tokens. task=language needs a causal model.")
    model.train()


def _check_dropout(
    config: Config, model: nn.Module, sites: list[Site], inputs: Inputs
) -> list[str]:
    dropout = config.dropout
    # Whatever kind is scheduled, no other dropout may stay on unasked.
    check = DropoutCheck(model, sites, "dropout", dropout.include, dropout.exclude)
    at_zero = _record(model, sites, 0.0, inputs)
    try:
        stays_on = check.stays_on(at_zero)
    except ValueError as error:
        raise UserError(re.sub(r"\b(include|exclude)\b", r"dropout.\1", str(error))) from error
    notes = [f"Left dropping at its own rate: {', '.join(stays_on)}."] if stays_on else []
    holders = {inner for site in find_sites(model) for inner in site.module.modules()}
    notes += [
        f"{draw.name} calls {draw.function} at any rate. If that makes a dropout mask, name its "
        "rate in dropout.include."
        for draw in at_zero.draws
        if not DROPPING.search(draw.function) and draw.module not in holders
    ][:1]
    if not sites:
        return notes
    if dropout.rate == 0:
        notes.append("With dropout.rate=0, nothing is dropped.")
    dropping = _record(model, sites, TRIAL_RATE, inputs)
    if not check.has_dropped(dropping):
        raise UserError(
            f"{label_of(config.model)} never uses its {dropout.kind} layers ({sites[0].name}) in "
            "training, so nothing would be dropped. Call them in forward(), or use schedule=none."
        )
    for draw in dropping.draws if config.device == "mps" else []:
        if "attention" in draw.function and not any(
            p.requires_grad for p in draw.module.parameters()
        ):
            raise UserError(
                f"On MPS, torch may not drop in frozen attention, as in {draw.name}.\n"
                "Leave that layer out with dropout.exclude, or use device=cpu."
            )
    notes.append(f"Scheduled as {dropout.kind}: {', '.join(site.name for site in sites)}.")
    return [*notes, HEAD_ONLY] if check.reaches_only_the_head(dropping) else notes


@torch.no_grad()
def _record(model: nn.Module, sites: list[Site], rate: float, inputs: Inputs) -> Recording:
    for site in sites:
        site.set_rate(rate)
    # Importing the compiler takes a second, and without it nothing can have been compiled.
    may_be_compiled = "torch._dynamo" in sys.modules
    eagerly = torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext()
    with eagerly, seeded(0), closing(Recording(model)) as recording:
        call(model, tree_map(torch.clone, inputs))
    return recording
