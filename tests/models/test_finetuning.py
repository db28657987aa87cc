"""Defaults for pretrained weights, freezing, and layer-wise learning-rate decay."""

import logging
from pathlib import Path

import pytest
import timm
import timm.optim
import torch
import transformers
from helpers import TINY, plan_of, prepared, step_once, trainer_of, write_images, write_module

from early_late.config.compose import Composer
from early_late.training.optimizer import parameter_groups

PHOTOS = ["dataset=folder", "dataset.root=photos", "dataset.cache=cache", "model.pretrained=true"]
VIT = ["model=timm", "model.name=vit_tiny_patch16_224"]


@pytest.fixture
def no_download(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **options: create(name, **options)
    )


@pytest.mark.parametrize(
    ("options", "size", "mean"),
    [
        (VIT, 224, [0.5, 0.5, 0.5]),
        (["model=timm", "model.name=efficientnet_b2"], 256, [0.485, 0.456, 0.406]),
        (["model=torchvision", "model.name=inception_v3", "dataset.channels=1"], 299, [0.449]),
        ([*VIT, "model.pretrained=false"], 32, None),
    ],
)
def test_size_mean_and_std_come_from_the_weights(options, size, mean):
    dataset = Composer([*PHOTOS, *options]).config().dataset
    assert (dataset.image_size, dataset.mean) == (size, mean)


def test_what_the_user_sets_stays_even_where_it_is_the_usual_default():
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("optimizer.lr: 0.004\ndataset: {mean: null, std: null}")
    config = Composer([*PHOTOS, *VIT, "dataset.image_size=32", "epochs=12"], Path("conf")).config()
    assert (config.optimizer.lr, config.dataset.image_size, config.epochs) == (0.004, 32, 12)
    assert config.dataset.mean is None


def test_learning_rate_and_length_are_chosen_and_printed_also_in_a_study(no_download):
    write_images("photos", 100)
    Path("config.yaml").write_text("model: timm\nmodel.name: test_vit\ndataset.image_size: 32")
    study = ["study.key=model.name", "study.values=[test_vit,test_resnet]"]
    arms = plan_of(*PHOTOS, *study, config_dir=Path()).arms
    assert [arm.run.peak_lr for arm in arms] == [3e-4, 1e-3] * 3
    assert {(arm.run.epochs, arm.run.batch_size) for arm in arms} == {(13, 20)}
    assert "optimizer.lr=0.0003, epochs=13, dataset.mean=[0.5, 0.5, 0.5]" in arms[0].run.notes[-1]


def test_a_local_transformers_model_trains_in_float32_and_its_weights_are_its_identity():
    code = "def load(): return [[1, 2, 3, n % 5] for n in range(40)]"
    options = [
        f"dataset._target_={write_module(code)}.load",
        "+model.pretrained_model_name_or_path=w",
    ]
    options += ["model._target_=transformers.AutoModelForCausalLM.from_pretrained"]
    runs = []
    for _ in range(2):
        config = transformers.GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=2)
        transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained("w")
        runs.append(prepared(*options))
    assert runs[0].identity != runs[1].identity
    assert runs[1].peak_lr == 5e-5
    assert {p.dtype for p in trainer_of(runs[1]).model.parameters()} == {torch.float32}


def test_transformers_reports_on_its_loading_once(capsys, caplog, monkeypatch):
    monkeypatch.setattr("early_late.models.build._built_before", set())
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    config = transformers.GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=2, pad_token_id=0)
    transformers.GPT2Model(config).save_pretrained("w")
    code = "def load(): return [{'input_ids': [1, 2, n % 5], 'label': n % 2} for n in range(40)]"
    trainer_of(
        prepared(
            f"dataset._target_={write_module(code)}.load",
            "dataset.allow_copies=true",
            "model._target_=transformers.AutoModelForSequenceClassification.from_pretrained",
            "+model.pretrained_model_name_or_path=w",
        )
    )
    assert len({record for record in caplog.records if "LOAD REPORT" in record.getMessage()}) == 1
    assert capsys.readouterr().err.count("Loading weights:   0%") == 1
    assert logging.getLogger("any").isEnabledFor(logging.WARNING)


def test_frozen_layers_keep_their_weights_and_statistics(refused):
    options = [*TINY, "model=resnet_micro", "gde.enabled=false"]
    trainer = trainer_of(prepared(*options, "optimizer.freeze=[conv1,bn1,layer1,layer2]"))
    before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    step_once(trainer)
    after = trainer.model.state_dict()
    changed = {
        name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])
    }
    assert changed == {"layer3", "layer4", "fc"}
    assert "conv1, bn1, layer1" in refused("train", *options, "optimizer.freeze=[stem]")
    assert "no parameters to train" in refused("train", *options, "optimizer.freeze=[*]")


def test_layer_decay_gives_timms_scales_for_a_vit_and_reaches_the_update():
    model = timm.create_model("test_vit")

    def scales(groups):
        return {p: group["lr_scale"] for group in groups for p in group["params"]}

    ours = scales(parameter_groups(model, 0.5))
    theirs = scales(timm.optim.param_groups_layer_decay(model, layer_decay=0.5))
    for name, parameter in model.named_parameters():
        if not name.startswith("norm."):  # timm puts the last norm into the last block
            assert ours[parameter] == theirs[parameter], name

    moves = []
    for decay in ("null", "0.5"):
        options = [*TINY, "model=cnn", "optimizer=sgd", f"optimizer.layer_decay={decay}"]
        trainer = trainer_of(prepared(*options))
        before = trainer.model.conv1.bias.detach().clone()
        step_once(trainer)
        moves.append(trainer.model.conv1.bias.detach() - before)
    torch.testing.assert_close(moves[1], moves[0] / 8, rtol=0.01, atol=1e-7)
