"""Which numbers count as drop rates, and of which kind."""

import pytest
import timm
import torch
from timm.layers import DropPath, drop_path
from torch import nn

from early_late import DropoutScheduler
from early_late.dropout.sites import find_sites, nothing_dropped


class Mixed(nn.Module):
    RATES = ("dropout", "attention_dropout", "hidden_dropout", "drop_rate", "attn_pdrop")
    OTHERS = ("lr_drop", "use_dropout", "n_drop", "label_dropout", "dropout_prob", "scale")

    def __init__(self):
        super().__init__()
        for name in self.RATES + self.OTHERS:
            setattr(self, name, 0.5)


def test_only_numbers_with_a_usual_name_are_changed():
    model = Mixed()
    DropoutScheduler(model, "standard", 0.25)
    assert {getattr(model, name) for name in Mixed.RATES} == {0.25}
    with nothing_dropped(model):
        assert {getattr(model, name) for name in Mixed.RATES} == {0}
        assert {getattr(model, name) for name in Mixed.OTHERS} == {0.5}


def test_patch_dropout_is_left_alone_unless_it_is_named():
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, patch_drop_rate=0.5)
    DropoutScheduler(model, "standard", 0.1, include="*")
    assert model.patch_drop.prob == 0.5
    assert DropoutScheduler(model, "standard", 0.1, include="patch_drop").layers == ["patch_drop"]
    assert model.patch_drop.prob == 0.1


def test_include_names_a_number_and_the_probe_then_knows_it_too():
    model = nn.Sequential(Mixed(), Mixed())
    scheduler = DropoutScheduler(model, "standard", 0.2, include="*.label_dropout")
    assert scheduler.layers == ["0.label_dropout", "1.label_dropout"]
    with nothing_dropped(model):
        assert model[1].label_dropout == 0
    assert (model[1].label_dropout, model[1].dropout) == (0.2, 0.5)


class DinoBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_path1, self.sample_drop_ratio = DropPath(0.3), 0.3

    def forward(self, x):
        if self.sample_drop_ratio > 0.1:
            kept = torch.randperm(len(x))[: int(len(x) * (1 - self.sample_drop_ratio))]
            return x.index_add(0, kept, x[kept])
        return x + self.drop_path1(x)


class MyDropPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_rate = 0.3

    def forward(self, x):
        return x * (torch.rand(len(x), 1) >= self.drop_rate)


class FunctionalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_path_rate = 0.3

    def forward(self, x):
        return x + drop_path(x, self.drop_path_rate, self.training)


@pytest.mark.parametrize("block", [DinoBlock, FunctionalBlock, lambda: nn.Sequential(MyDropPath())])
def test_a_drop_path_number_is_stochastic_depth_and_ends_at_the_cutoff(block):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(block(), block(), block()), torch.ones(50, 2)
    sites = find_sites(model)
    assert {site.kind for site in sites} == {"stochastic_depth"}
    scheduler = DropoutScheduler(model, "early", 0.4, 2, kind="stochastic_depth")
    for site in sites:
        assert getattr(site.owner, site.attribute) == pytest.approx(0.2 * int(site.name[0]))
    assert not torch.equal(model(inputs), model(inputs))
    scheduler.set_step(2)
    assert torch.equal(model(inputs), model(inputs))


def test_a_rate_that_the_whole_model_keeps_takes_no_place_in_the_ramp():
    model = nn.Sequential(FunctionalBlock(), FunctionalBlock(), FunctionalBlock())
    model.drop_path_rate = 0.3
    DropoutScheduler(model, "standard", 0.4, kind="stochastic_depth")
    assert [block.drop_path_rate for block in model] == pytest.approx([0, 0.2, 0.4])


def test_lora_without_dropout_does_not_hand_over_the_frozen_base_model():
    adapter = nn.Linear(4, 4)
    adapter.lora_dropout = nn.ModuleDict({"default": nn.Identity()})  # as PEFT builds it at 0
    model = nn.Sequential(adapter, nn.Dropout(0.3))
    with pytest.raises(ValueError, match="lora_dropout above 0"):
        DropoutScheduler(model, "standard")
    assert model[1].p == 0.3
    assert DropoutScheduler(model, "standard", include="1").layers == ["1"]
