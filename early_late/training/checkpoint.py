"""checkpoint.pt: tensors and plain values only, so that opening it runs no code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from early_late.base.errors import UserError
from early_late.base.files import replacing
from early_late.data.splits import Inputs
from early_late.models.weights import copied, load_state, sample_outputs, state_of
from early_late.store.folder import FINAL, FORMAT_VERSION, check_version
from early_late.store.migrations.records import upgrade_checkpoint
from early_late.training.trainer import Trainer

HISTORY = ("epochs", "gradients", "layers", "seconds", "probe_seconds")  # saved as they are


def save_checkpoint(trainer: Trainer) -> None:
    history, folder = trainer.history, trainer.run.folder
    scores = {name: torch.from_numpy(values) for name, values in history.scores.items()}
    content = {
        "format_version": FORMAT_VERSION,
        "identity": folder.identity_hash(),
        "step": trainer.step,
        **{key: getattr(history, key) for key in HISTORY},
        "scores": scores.pop(trainer.run.metric.name, None),
        "other_scores": scores,  # so that a study on another metric can reuse the run
        "preprocessing": trainer.loader.data.preprocessing,
        "sample": _sample(trainer) if history.status == "finished" else None,
    }
    keeps = trainer.run.keeps if history.status in FINAL else "all"
    if keeps != "scores":
        content |= _weights(trainer)
    if keeps == "all":
        content |= _optimizer_state(trainer)
    if trainer.probe.gradient_before is not None:  # for gde.cosine, from the step before
        content["gradient_before"] = trainer.probe.gradient_before
    buffer = io.BytesIO()  # torch's own writer hides a full disk behind an assertion
    torch.save(content, buffer)
    with replacing(folder.checkpoint) as file:
        file.write(buffer.getbuffer())


def restore(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    history = trainer.history
    trainer.step = checkpoint["step"]
    if trainer.run.keeps != "scores" or "model" in checkpoint:
        restore_model(trainer.model, checkpoint)
        if trainer.ema:
            with trainer.ema.swapped_in():
                trainer.model.load_state_dict(checkpoint["model_ema"])
    if "optimizer" in checkpoint:
        state, names = checkpoint["optimizer"], _parameter_names(trainer)
        groups = checkpoint["optimizer_groups"] or trainer.optimizer.state_dict()["param_groups"]
        by_index = {index: state[name] for index, name in enumerate(names) if state.get(name)}
        trainer.optimizer.load_state_dict({"state": by_index, "param_groups": groups})
    trainer.probe.gradient_before = checkpoint.get("gradient_before")
    for key in HISTORY:
        setattr(history, key, checkpoint[key])
    if checkpoint["scores"] is not None:
        scores = checkpoint["other_scores"] | {trainer.run.metric.name: checkpoint["scores"]}
        history.scores = {name: values.numpy() for name, values in scores.items()}
    if history.epochs:  # a kill may have come between the last checkpoint and its summary
        history.update_status()


def restore_model(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    if "model" not in checkpoint:
        raise UserError(
            "This run only served a search, so it kept no weights. Use one under runs/, or train "
            "it again with `early-late train --config-dir RUN output_dir=NEW`."
        )
    load_state(model, checkpoint)


def _weights(trainer: Trainer) -> dict[str, Any]:
    content = {key: copied(tensors) for key, tensors in state_of(trainer.model).items()}
    if trainer.ema:
        with trainer.ema.swapped_in():
            content["model_ema"] = copied(trainer.model.state_dict())
    return content


def _optimizer_state(trainer: Trainer) -> dict[str, Any]:
    names, optimizer = _parameter_names(trainer), trainer.optimizer.state_dict()
    return {
        "optimizer": {names[index]: copied(slots) for index, slots in optimizer["state"].items()},
        "optimizer_groups": optimizer["param_groups"],
    }


def _sample(trainer: Trainer) -> tuple[Inputs, torch.Tensor]:
    """The inputs are made up, so that no training example is stored."""

    def made_up(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return torch.arange(tensor[0].numel()).sin().view_as(tensor[:1])
        return torch.ones_like(tensor[:1]).clamp(max=tensor.max())  # an id that exists

    inputs = tree_map(made_up, trainer.loader.data.example[0])
    with trainer.evaluated_weights():
        return inputs, sample_outputs(trainer.model.eval(), inputs)


def load_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Restore it, or delete the folder and train again.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load ignores the checksums
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.PickleError, RuntimeError, EOFError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values. "
            "Restore it from a copy, or delete the run's folder to train again."
        ) from error
    check_version(content, path)
    return upgrade_checkpoint(content)


def _parameter_names(trainer: Trainer) -> list[str]:
    """In the order in which the optimizer numbers them."""
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return [names[p] for group in trainer.optimizer.param_groups for p in group["params"]]
