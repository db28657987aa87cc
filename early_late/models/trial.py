"""One trial of a model before training: does it fit, and can its runs be compared and resumed?"""

import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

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
from early_late.tasks.task import Task, tensor_of

TRIAL_RATE = 0.5
LONG_RUN = 100_000  # steps, to which a counter is moved on to see whether it matters
START_VALUES = 12  # kept of the outputs in each mode
HEAD_ONLY = "That is only the head's dropout, which the paper never uses."


def try_model(config: Config, data: Data, task: Task) -> tuple[nn.Module, list[str]]:
    """Refuse a model that fails the trial. Returns the used model, and notes for the user."""
    label, inputs = label_of(config.model), trial_batch(config, data)[0]
    notes: list[str] = []
    with explaining_failures(config, data):
        model, sites = set_up_model(config, data, notes)
        twin, _ = set_up_model(config, data)
        _check_builds(label, model, twin)
        twins_buffers = copied(dict(twin.named_buffers()))
        notes.append(check_fit(config, data, task, model))
        _imitate_training(model, inputs)
        if not _are_equal(dict(twin.named_buffers()), twins_buffers):
            raise _shares_weights(label)  # such as a frozen BatchNorm, whose statistics still move
        _check_state(label, model, twin, inputs)
        _check_nothing_is_ignored(label, model, inputs)
        if data.source.task == "language":
            _check_causal(label, model, inputs)
        return model, notes + _check_dropout(config, model, sites, inputs)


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
def _check_nothing_is_ignored(label: str, model: nn.Module, inputs: Inputs) -> None:
    """Refuse an entry of the items that the model swallows, and a loss that we would not add."""
    outputs = call(model, inputs)
    for name in outputs if isinstance(outputs, Mapping) else ():
        if name.endswith("_loss") and torch.is_tensor(outputs[name]):
            raise UserError(
                f"{label} gives an {name}, which training would leave out.\nTurn that off, or keep "
                "your own training loop and use early_late.diagnose."
            )
    if not isinstance(inputs, dict):
        return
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


def _check_builds(label: str, model: nn.Module, twin: nn.Module) -> None:
    trained = {p.data_ptr() for p in model.parameters() if p.requires_grad and p.numel()}
    if any(parameter.data_ptr() in trained for parameter in twin.parameters()):
        raise _shares_weights(label)
    if not _are_equal(model.state_dict(), twin.state_dict()):
        raise UserError(
            f"Two builds of {label} from one seed differ, so arms could not be paired.\n"
            "Draw its weights from the global generator of torch, NumPy or Python."
        )


def _shares_weights(label: str) -> UserError:
    return UserError(
        f"Two builds of {label} share weights, so each run would go on from the one before.\n"
        "Make the layers inside the function or class that builds it, or copy.deepcopy them there."
    )


def _imitate_training(model: nn.Module, inputs: Inputs) -> None:
    """Change the weights, make a pass, and move on whatever counts the passes."""
    wake(model)
    _nudge(model.parameters())
    counters = _counters(model)
    outputs_of(model, inputs)
    for (module, name), count in _counters(model).items():
        if step := count - counters.get((module, name), count):
            setattr(module, name, count + LONG_RUN * step)


def _check_state(label: str, model: nn.Module, twin: nn.Module, inputs: Inputs) -> None:
    """A new model must take over from a used one, as it does when a run resumes."""
    with as_user_error(
        f"A trained {label} does not load into a new one", "\nBuild it in __init__."
    ):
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
    for draw in at_zero.draws:
        if not DROPPING.search(draw.function) and draw.module not in holders:
            notes.append(
                f"{draw.name} calls {draw.function} at any rate. If that makes a dropout mask, "
                "name its rate in dropout.include."
            )
            break
    if not sites:
        return notes

    dropping = _record(model, sites, TRIAL_RATE, inputs)
    if not check.has_dropped(dropping):
        raise UserError(
            f"{label_of(config.model)} never uses its {dropout.kind} layers ({sites[0].name}) in "
            "training, so nothing would be dropped. Call them in forward(), or use schedule=none."
        )
    notes.append(f"Scheduled as {dropout.kind}: {', '.join(site.name for site in sites)}.")
    if check.reaches_only_the_head(dropping):
        notes.append(HEAD_ONLY)
    if dropout.rate == 0:
        notes.append("With dropout.rate=0, nothing is dropped.")
    return notes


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


@torch.no_grad()
def _nudge(parameters: Iterable[nn.Parameter]) -> None:
    """Change the trained ones a little, the same way every time."""
    for parameter in parameters:
        if parameter.requires_grad:
            torch.atleast_1d(parameter)[..., ::3].add_(0.01)


def _counters(model: nn.Module) -> dict[tuple[nn.Module, str], int]:
    attributes = ((module, *item) for module in model.modules() for item in vars(module).items())
    return {(module, name): value for module, name, value in attributes if type(value) is int}


def _are_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    tensors = (
        name for name, value in first.items() if torch.is_tensor(value) and not value.is_sparse
    )
    return first.keys() == second.keys() and all(
        first[name].shape == second[name].shape
        and torch.allclose(first[name], second[name], equal_nan=True)
        for name in tensors
    )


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
