"""Files of weights, as the paper's code writes them: to start from, and to evaluate."""

import argparse
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, prepared, trainer_of, write_images

from early_late import load_run
from early_late.config.compose import Composer
from early_late.data.run_data import data_of
from early_late.models.build import build_model
from early_late.models.weights import load_weights, read_weights

FAMILIES = {
    "vit_tiny": ["model.depth=1"],
    "mixer_s32": ["model.depth=1", "model.width=32"],
    "swin_femto": ["model.depths=[2,1,1,1]", "model.width=8", "model.heads=[1,1,1,1]"],
    "convnext_femto": ["model.depths=[1,1,2,1]", "model.widths=[8,8,16,16]"],
}
# From timm's names to those of the original Swin and ConvNeXt code.
THEIR_NAMES = {
    "swin_femto": [
        (r"layers\.(\d)\.downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample"),
        (r"head\.fc", "head"),
    ],
    "convnext_femto": [
        (r"^stem", "downsample_layers.0"),
        (r"stages\.(\d)\.downsample", r"downsample_layers.\1"),
        (r"\.blocks", ""),
        (r"conv_dw", "dwconv"),
        (r"mlp\.fc", "pwconv"),
        (r"head\.norm", "norm"),
        (r"head\.fc", "head"),
    ],
}


def built(name, classes, seed):
    config = Composer([f"model={name}", f"seed={seed}", *FAMILIES[name]]).config()
    facts = {"in_channels": 3, "image_size": 224, "num_classes": classes}
    return build_model(config, facts).eval()


def save_as_the_papers_code(model, name=""):
    weights = {}
    for key, value in model.state_dict().items():
        for pattern, replacement in THEIR_NAMES.get(name, []):
            key = re.sub(pattern, replacement, key)
        weights[key] = value
    if name == "swin_femto":
        weights["layers.0.blocks.0.attn.relative_position_index"] = torch.zeros(49, 49)
        weights["layers.0.blocks.1.attn_mask"] = torch.zeros(64, 49, 49)
    optimizer = {"state": {}, "param_groups": [{"lr": np.float64(4e-3)}]}
    content = {"model": weights, "optimizer": optimizer, "args": argparse.Namespace(epochs=300)}
    torch.save(content, "theirs.pth")
    return Path("theirs.pth")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_loads_and_keeps_its_own_head_if_that_differs(name):
    trained, same, smaller = built(name, 10, 0), built(name, 10, 1), built(name, 3, 1)
    path = save_as_the_papers_code(trained, name)
    images = torch.randn(1, 3, 224, 224)
    weights, _ = read_weights(path)
    assert load_weights(same, weights, path) is None
    assert torch.equal(same(images), trained(images))
    head = smaller.get_classifier().weight.clone()
    assert "has 10 outputs, and this dataset needs 3" in load_weights(smaller, weights, path)
    assert torch.equal(smaller.forward_features(images), trained.forward_features(images))
    assert torch.equal(smaller.get_classifier().weight, head)


def test_a_new_head_is_noted_for_training_and_refused_for_evaluation(refused):
    write_images("images", 3, size=14)
    two_classes = ["dataset=folder", "dataset.root=images", "dataset.cache=cache"]
    two_classes += ["dataset.image_size=14", "dataset.channels=1"]
    path = save_as_the_papers_code(trainer_of(prepared(*TINY)).model)
    notes = " ".join(prepared(*two_classes, f"model.checkpoint={path}").notes)
    assert "the head starts from random weights" in notes
    assert "has 10 outputs" in refused("evaluate", path, *two_classes)
    assert "does not fit" in refused("evaluate", path, "model=cnn")
    assert "does not exist" in refused("evaluate", "typo.pth")


class MakesAFile:
    def __reduce__(self):
        return Path("made").touch, ()


def test_no_pickled_code_runs(refused):
    torch.save({"model": {}, "args": argparse.Namespace(extra=MakesAFile())}, "other.pth")
    assert "not a readable file" in refused("train", *TINY, "model.checkpoint=other.pth")
    assert not Path("made").exists()


def test_a_file_is_evaluated_with_top_5_accuracy(run):
    run("train", *TINY, "model.depth=2", "output_dir=out")
    printed = run("evaluate", "out/checkpoint.pt", "--config-dir", "out")
    assert run("evaluate", "out/checkpoint.pt", *TINY, "model.depth=2") == printed
    test = data_of(prepared(*TINY).config).held_out
    best = load_run("out").predict(test.inputs).argsort(descending=True)[:, :5].numpy()
    top_5 = 100 * (best == test.targets[:, None]).any(axis=1).mean()
    assert re.search(rf"Top-5 accuracy +{top_5:.2f}%", printed)
    assert re.search(rf"Accuracy +{100 * (best[:, 0] == test.targets).mean():.2f}%", printed)
