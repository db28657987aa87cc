"""The paper's models and recipes, other people's models, and the user's own."""

import pytest
import timm
import torch
import torchvision
from helpers import (
    TINY,
    assert_same_run,
    prepared,
    step_once,
    summary,
    trainer_of,
    weights,
    write_images,
    write_module,
)

from early_late import load_run
from early_late.config import packaged_options
from early_late.config.compose import Composer
from early_late.dropout.sites import find_sites, select_sites
from early_late.models import build
from early_late.models.build import build_model
from early_late.training.optimizer import is_decayed

ATTENTION = ["attn.attn_drop", "attn.proj_drop", "mlp.drop1", "mlp.drop2"]
MIXING = [f"{mlp}.drop{n}" for mlp in ("mlp_tokens", "mlp_channels") for n in (1, 2)]
SWIN_BLOCKS = [
    f"layers.{s}.blocks.{b}" for s, depth in enumerate((2, 2, 6, 2)) for b in range(depth)
]
VIT = ["pos_drop"] + [f"blocks.{b}.{place}" for b in range(12) for place in ATTENTION]
PAPER = {
    "vit_tiny": (5_717_416, 12, VIT),
    "vit_small": (22_050_664, 12, VIT),
    "vit_base": (86_567_656, 12, VIT),
    "mixer_s32": (19_104_624, 8, [f"blocks.{b}.{place}" for b in range(8) for place in MIXING]),
    "mixer_b16": (59_880_472, 12, [f"blocks.{b}.{place}" for b in range(12) for place in MIXING]),
    "swin_femto": (
        5_126_988,
        12,
        ["patch_embed.pos_drop"] + [f"{b}.{place}" for b in SWIN_BLOCKS for place in ATTENTION],
    ),
    "convnext_femto": (5_217_784, 12, []),
}


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_parameter_counts_places_and_ramp(name):
    parameters, blocks, places = PAPER[name]
    with torch.device("meta"):
        facts = {"in_channels": 3, "image_size": 224, "num_classes": 1000}
        model = build_model(Composer([f"model={name}"]).config(), facts)
    assert sum(p.numel() for p in model.parameters()) == parameters
    assert [site.name for site in find_sites(model) if site.kind == "dropout"] == places
    rates = {}
    for site in select_sites(model, "stochastic_depth"):
        site.set_rate(0.5)
        rates[site.name.rpartition(".")[0]] = site.owner.drop_prob
    ramp = [0.5 * index / (blocks - 1) for index in range(1, blocks)]
    assert [rate for rate in rates.values() if rate] == pytest.approx(ramp)
    for decayed in (n for n, p in model.named_parameters() if is_decayed(n, p)):
        assert decayed.endswith(".weight")
        assert "norm" not in decayed


@pytest.mark.parametrize(
    ("experiment", "model", "schedule", "kind", "rate", "epochs", "mixup"),
    [
        ("paper_basic", "vit_tiny", "early", "dropout", 0.1, 300, 0.8),
        ("paper_basic", "swin_femto", "early", "dropout", 0.5, 300, 0.8),
        ("paper_basic", "swin_femto", "standard", "dropout", 0.1, 300, 0.8),
        ("paper_basic_sd", "mixer_s32", "early", "stochastic_depth", 0.7, 300, 0.8),
        ("paper_basic_sd", "vit_tiny", "standard", "stochastic_depth", 0.1, 300, 0.8),
        ("paper_improved", "swin_femto", "early", "dropout", 0.7, 600, 0.3),
        ("paper_improved_sd", "swin_femto", "early", "stochastic_depth", 0.5, 600, 0.3),
        ("paper_improved_sd", "vit_tiny", "early", "stochastic_depth", 0.7, 600, 0.3),
        ("paper_late", "vit_base", "late", "stochastic_depth", 0.4, 300, 0.8),
        ("paper_late", "mixer_b16", "standard", "stochastic_depth", 0.2, 300, 0.8),
    ],
)
def test_cells_of_the_papers_tables(experiment, model, schedule, kind, rate, epochs, mixup):
    names = [f"experiment={experiment}", f"model={model}", f"schedule={schedule}"]
    config = Composer([*names, "dataset.root=imagenet"]).config()
    assert (config.dropout.kind, config.dropout.rate) == (kind, rate)
    assert (config.epochs, config.augment.mixup, config.schedule.name) == (epochs, mixup, schedule)
    assert config.schedule.cutoff_epoch == config.warmup_epochs == 50


@pytest.mark.parametrize("experiment", packaged_options("experiment"))
def test_every_shipped_experiment_trains(run, experiment):
    options = [
        "epochs=1",
        "dataset.train_size=512",
        "batch_size=64",
        "dataset.evaluate_on=validation",
    ]
    if experiment.startswith("paper"):
        for split in ("train", "val"):
            write_images(f"imagenet/{split}", 3, ("n01", "n02"), suffix=".JPEG")
        options = ["dataset.root=imagenet", "dataset.cache=cache", "dataset.image_size=32"]
        options += ["epochs=1", "batch_size=2", "model.depth=2"]
        options += ["warmup_share=0.2", "schedule.cutoff_share=0.2"]
    elif experiment.startswith(("cifar", "tiny_imagenet")):
        for split, count in (("train", 8), ("test", 3)):
            write_images(f"images/{split}", count)
        options = ["dataset.root=images", "dataset.cache=cache", "dataset.train_size=12"]
        options += ["epochs=1", "batch_size=2", "warmup_share=0.5", "gde.every=3"]
    elif experiment == "penguins":
        options = ["epochs=2"]
    run(
        "train",
        f"experiment={experiment}",
        *options,
        "gde.points=2",
        "gde.batches=2",
        "output_dir=out",
    )
    assert summary("out")["status"] == "finished"


@pytest.mark.parametrize(
    "name",
    sorted(
        set(packaged_options("model")) - {"timm", "torchvision", "custom", "linear", "gpt_micro"}
    ),
)
def test_every_shipped_model_trains(name):
    write_images("images", 3)
    options = ["dataset=folder", "dataset.root=images", "dataset.cache=cache", "batch_size=2"]
    if name == "convnext_femto":
        options.append("dropout.kind=stochastic_depth")
    if name.startswith(("vit", "mixer")):
        options.append("model.depth=2")
    trainer = trainer_of(prepared(f"model={name}", *options, "gde.enabled=false"))
    parameter = list(trainer.model.parameters())[-2]
    before = parameter.detach().clone()
    step_once(trainer)
    assert parameter.isfinite().all()
    assert not torch.equal(parameter, before)


@pytest.mark.parametrize(
    "options",
    [
        ["model=torchvision", "model.name=efficientnet_b0"],
        ["model=timm", "model.name=resnet10t", "+model.drop_rate=0.5", "+model.drop_path_rate=0.5"],
    ],
)
def test_none_means_none_whatever_the_model_was_built_with(options):
    model = trainer_of(prepared(*TINY, *options, "schedule=none")).model
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    inputs = torch.randn(8, 1, 14, 14)
    assert model.training
    assert torch.equal(model(inputs), model(inputs))


def test_an_experiment_leaves_the_shape_of_a_named_model_alone():
    assert Composer(["experiment=overfit"]).config().model["width"] == 256
    assert Composer(["experiment=overfit", "model=linear"]).config().model["depth"] == 0


def test_the_log_names_the_layers_and_says_when_that_is_only_the_head():
    resnet = [*TINY, "model=timm", "model.name=resnet10t"]
    assert "only the head" in " ".join(prepared(*resnet).notes)
    notes = " ".join(prepared(*resnet, "dropout.kind=stochastic_depth").notes)
    assert "layer4.0.drop_path" in notes
    assert "only the head" not in notes + " ".join(prepared(*TINY).notes)


def test_pretrained_starts_from_the_hubs_weights():
    name = "resnet18.a1_in1k"
    try:
        expected = timm.create_model(name, pretrained=True).layer3[0].conv1.weight
    except (OSError, RuntimeError) as error:
        pytest.skip(f"the model hub is out of reach: {error}")
    model = trainer_of(
        prepared(*TINY, "model=timm", f"model.name={name}", "model.pretrained=true")
    ).model
    assert torch.equal(model.layer3[0].conv1.weight, expected)
    assert (model.conv1.in_channels, model.fc.out_features) == (1, 10)


def test_a_pretrained_torchvision_model_is_fitted_to_the_dataset(monkeypatch):
    downloaded = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: downloaded
    )
    write_images("images", 3)
    options = ["dataset=folder", "dataset.root=images", "dataset.cache=cache", "dataset.channels=1"]
    options += ["model=torchvision", "model.name=squeezenet1_1", "model.pretrained=true"]
    options += ["dataset.image_size=32"]
    model = trainer_of(prepared(*options)).model
    torch.testing.assert_close(
        model.features[0].weight, downloaded["features.0.weight"].sum(1, True)
    )
    assert model(torch.zeros(3, 1, 32, 32)).shape == (3, 2)


def test_a_checkpoint_gives_the_starting_weights(run, refused):
    run("train", *TINY, "output_dir=first")
    start = "model.checkpoint=first/checkpoint.pt"
    model = trainer_of(prepared(*TINY, start, "seed=5")).model
    torch.testing.assert_close(dict(model.state_dict()), weights("first"), rtol=0, atol=0)
    assert "does not fit" in refused("train", *TINY, start, "model.width=8")
    assert "not a readable file" in refused("train", *TINY, "model.checkpoint=first/config.yaml")


NET = """
from torch import nn
from torch.nn import functional as F
{imports}

class Net(nn.Module):
    def __init__(self, in_features, num_classes, width=8):
        super().__init__()
        self.hidden, self.head = nn.Linear(in_features, width), nn.Linear(width, num_classes)
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        x = self.hidden(x.flatten(1)).relu()
        return {output}
"""


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("self.head(x)", "never uses"),
        ("self.head(F.dropout(self.drop(x), 0.3, self.training))", "no schedule reaches"),
        ("self.head(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))", "no schedule"),
        ("self.head(x * x.new_empty(x.shape).bernoulli_(0.5))", "no schedule reaches"),
        ("self.drop(x)", "one logit a class"),
        ("self.head(x[:, :3])", "fails on a batch"),
        ("self.head(self.drop(x)), x.mean()", "also returns a loss (item 1)"),
        ("self.head(self.drop(x)), {'kl': x.mean().view(1)}", "also returns a loss"),
        ("[self.head(self.drop(x))]", "gives a list"),
    ],
)
def test_a_users_model_that_cannot_work_is_refused(refused, output, message):
    module = write_module(NET.format(imports="", output=output))
    assert message in refused("train", *TINY, f"model._target_={module}.Net")


def test_a_tuple_with_the_outputs_first_trains_as_they_do_alone(run):
    for name, extras in (("alone", ""), ("tuple", ", None, x, x.mean().detach()")):
        module = write_module(NET.format(imports="", output=f"self.head(self.drop(x)){extras}"))
        run("train", *TINY, f"model._target_={module}.Net", f"output_dir={name}")
    assert_same_run("alone", "tuple")
    assert "Training recorded" in run("evaluate", "tuple")
    assert load_run("tuple").predict(torch.zeros(3, 1, 14, 14).byte().numpy()).shape == (3, 10)


@pytest.mark.parametrize("limit", ["tensors", "memory"])
def test_building_stops_at_the_limit(refused, monkeypatch, limit):
    if limit == "tensors":
        monkeypatch.setattr(build, "MAX_TENSORS", 10)
    else:
        monkeypatch.setattr(build, "memory_bytes", lambda: 100_000)
    assert "it has over" in refused("train", *TINY)


def test_a_rate_that_only_include_names_is_zero_without_dropout_too():
    text = NET.format(
        imports="import torch", output="self.head(x * (torch.rand_like(x) >= self.q))"
    )
    module = write_module(text.replace("self.drop = nn.Dropout(0.5)", "self.q = 0.5"))
    options = [*TINY, f"model._target_={module}.Net", "schedule=none"]
    named, unnamed = prepared(*options, "dropout.include=[q]"), prepared(*options)
    assert [trainer_of(run).model.q for run in (named, unnamed)] == [0, 0.5]
    assert ["calls rand_like" in " ".join(run.notes) for run in (named, unnamed)] == [False, True]
    assert named.identity != unnamed.identity


def test_dropout_that_the_user_leaves_on_is_named():
    module = write_module(NET.format(imports="", output="self.head(F.dropout(self.drop(x)))"))
    for schedule in ("none", "early"):
        options = [f"model._target_={module}.Net", f"schedule={schedule}"]
        notes = prepared(*TINY, *options, "dropout.exclude=[forward]").notes
        assert "Left dropping at its own rate: forward." in notes
