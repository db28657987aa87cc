"""The paper's recipes against facts about its code."""

import numpy as np
import pytest
import torch
from helpers import TINY, first_batch, prepared, trainer_of, write_images
from PIL import Image
from timm.data import create_transform

from early_late.base.randomness import seeded
from early_late.data.run_data import data_of
from early_late.data.splits import Request
from early_late.training.evaluation import evaluate

SMALL = ["experiment=paper_basic", "dataset=fashion14", "model=vit_micro", "model.depth=1"]


def test_the_warm_up_rises_from_zero_for_50_epochs_in_a_run_of_any_length():
    run = prepared(*SMALL, "epochs=100")
    steps = 50 * run.steps_per_epoch
    assert run.cutoff_step == steps
    rates = [run.lr_at(step) for step in range(steps + 1)]
    assert rates == pytest.approx([*np.linspace(0, 4e-3, steps), 4e-3])


def test_the_tiny_imagenet_recipe_measures_within_the_papers_warm_up():
    for split, count in (("train", 48), ("val", 3)):
        write_images(f"images/{split}", count)
    options = ["dataset.root=images", "dataset.cache=cache", "dataset.train_size=96"]
    run = prepared("experiment=tiny_imagenet_gde", *options, "batch_size=2")
    assert run.steps_per_epoch == 98_304 // 2048
    assert sorted(run.probe_steps) == list(range(0, 501, 50))
    rates = [run.lr_at(step) for step in range(501)]
    assert rates == pytest.approx(np.linspace(0, 4e-3, 15_600)[:501], rel=1e-3)


def test_the_recipe_is_tf32_also_on_a_gpu_with_bf16(monkeypatch):
    monkeypatch.setattr("early_late.training.precision.has_fast_bf16", lambda device: True)
    assert prepared(*SMALL).config.precision == "tf32"
    assert prepared(*SMALL, "precision=auto").config.precision == "bf16"


@pytest.mark.parametrize(("options", "std"), [(SMALL, 0.02), (["model=vit_micro"], 1e-6)])
def test_only_the_papers_recipes_start_the_class_token_as_it_does(options, std):
    model = trainer_of(prepared(*options, "model.width=192")).model
    assert model.net.cls_token.std().item() == pytest.approx(std, rel=0.2)


@pytest.mark.parametrize(("processes", "pieces"), [(1, 32), (3, 11), (8, 4), (32, 1), (64, 1)])
def test_pieces_follow_the_number_of_processes(monkeypatch, processes, pieces):
    alone = prepared(*SMALL)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    run = prepared(*SMALL)
    assert run.config.accumulation_steps == pieces
    assert run.identity == alone.identity


def test_a_batch_comes_in_pieces_of_128_unless_their_number_is_given():
    loader = trainer_of(prepared(*SMALL, "batch_size=384")).loader
    assert [len(inputs) for inputs, _ in first_batch(loader)] == [128, 128, 128]
    assert prepared(*SMALL, "accumulation_steps=2").micro_batch_size == 2048


def test_the_probe_and_the_evaluation_keep_to_pieces_of_128_too():
    options = ["model=cnn", "dataset.train_size=640", "batch_size=640", "augment.randaugment=0"]
    run = prepared(*SMALL[:2], *options, "dataset.evaluate_on=validation", "gde.batches=2")
    trainer, sizes = trainer_of(run), []
    trainer.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    trainer.probe.measure(0)
    evaluate(trainer.predict, trainer.loader)
    assert max(sizes) == 128


def test_a_set_in_memory_gets_the_randaugment_of_timms_policy_string():
    config = prepared(*TINY, "augment.randaugment=9", "augment.paper_randaugment=true").config
    split = data_of(config).train
    request = Request(np.arange(64), seed=7)
    [(actual, _)] = split.batches([request], config.augment, torch.device("cpu"))
    _, policy, _ = create_transform(
        14,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        mean=[split.mean.item() / 255],
        separate=True,
    )
    with seeded(7):
        images = [policy(Image.fromarray(image[0].numpy())) for image in split.inputs[:64]]
    expected = (torch.from_numpy(np.stack(images))[:, None] - split.mean) / split.std
    torch.testing.assert_close(actual, expected.float())
    assert prepared(*SMALL).config.augment.paper_randaugment
