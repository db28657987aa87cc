"""DropoutScheduler on other people's models, judged by what the models do."""

import pickle
import subprocess
import sys

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torchvision import models

from early_late import DropoutScheduler

IMAGES, SEQUENCES, TOKENS = (
    torch.randn(6, 3, 32, 32),
    torch.randn(6, 5, 8),
    torch.arange(30).view(6, 5),
)
TEXT = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options)


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


DROPOUT = {
    "torch Dropout2d": (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout2d(0.1)), IMAGES),
    "torch AlphaDropout": (lambda: nn.Sequential(nn.Linear(8, 8), nn.AlphaDropout()), SEQUENCES),
    "torch attention": (lambda: Attention(8, 2), SEQUENCES),
    "torch LSTM": (lambda: nn.LSTM(8, 8, num_layers=2), SEQUENCES),
    "torch encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16), SEQUENCES),
    "torchvision ViT": (lambda: models.VisionTransformer(32, 8, 2, 2, 16, 16, 0.1, 0.1), IMAGES),
    "torchvision Swin": (
        lambda: models.SwinTransformer(
            [4, 4], **SWIN, window_size=[4, 4], attention_dropout=0.2, stochastic_depth_prob=0
        ),
        IMAGES,
    ),
    "torchvision SqueezeNet": (lambda: models.squeezenet1_1(num_classes=5), IMAGES),
    "timm ViT": (
        from_timm("vit_tiny_patch16_224", img_size=32, depth=2, attn_drop_rate=0.2),
        IMAGES,
    ),
    "timm ResNet": (from_timm("resnet10t"), IMAGES),
    "timm MobileNet": (from_timm("mobilenetv3_small_050", drop_rate=0.2), IMAGES),
    "timm Mixer": (lambda: timm.models.MlpMixer(img_size=32, embed_dim=16, num_blocks=2), IMAGES),
    "BERT": (lambda: hf.BertModel(hf.BertConfig(**TEXT, intermediate_size=16)), TOKENS),
    "GPT-2": (
        lambda: hf.GPT2Model(hf.GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2)),
        TOKENS,
    ),
    "Llama": (lambda: hf.LlamaModel(hf.LlamaConfig(**TEXT, intermediate_size=16)), TOKENS),
    "T5": (
        lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=40, d_model=16, d_ff=16, num_layers=2)),
        TOKENS,
    ),
    "OPT": (lambda: hf.OPTModel(hf.OPTConfig(**TEXT, ffn_dim=16, word_embed_proj_dim=16)), TOKENS),
}
DEPTH = {
    "timm ViT": (
        from_timm("vit_tiny_patch16_224", img_size=32, depth=3, drop_path_rate=0.1),
        IMAGES,
    ),
    "timm ResNet": (from_timm("resnet10t", drop_path_rate=0.1), IMAGES),
    "timm ConvNeXt": (from_timm("convnext_atto", drop_path_rate=0.1), IMAGES),
    "torchvision Swin": (
        lambda: models.SwinTransformer([4, 4], **SWIN, window_size=[4, 4]),
        IMAGES,
    ),
    "Transformers Swin": (
        lambda: hf.SwinModel(hf.SwinConfig(image_size=32, window_size=4, **SWIN)),
        IMAGES,
    ),
}


def passes_differ(model, inputs):
    with torch.no_grad():
        outputs = [model(inputs) for _ in range(2)]
    return not torch.equal(*(o if torch.is_tensor(o) else o[0] for o in outputs))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("dropout", name) for name in DROPOUT] + [("stochastic_depth", name) for name in DEPTH],
)
def test_passes_differ_before_the_cutoff_and_agree_after_it(kind, name):
    torch.manual_seed(0)
    build, inputs = (DROPOUT if kind == "dropout" else DEPTH)[name]
    model = build().train()
    for parameter in model.parameters():  # several start with zeroed branches
        nn.init.normal_(parameter, std=0.2)
    structure = list(model.state_dict()), list(model.named_modules())
    scheduler = DropoutScheduler(model, "early", 0.6, cutoff_step=3, kind=kind)
    assert passes_differ(model, inputs)
    for _ in range(3):
        scheduler.step()
    assert not passes_differ(model, inputs)
    assert (list(model.state_dict()), list(model.named_modules())) == structure


def small_model():
    return nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8), nn.Dropout(0.2), nn.Linear(8, 2))


@pytest.mark.parametrize("wrapper", ["compile", "ddp"])
def test_it_sees_through_wrappers(wrapper, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "compile":
            model = torch.compile(small_model(), backend="eager")
        else:
            model = nn.parallel.DistributedDataParallel(small_model())
        scheduler = DropoutScheduler(model, "late", 0.5, cutoff_step=1)
        assert scheduler.layers == ["0", "2"]
        assert not passes_differ(model, SEQUENCES)
        scheduler.step()
        assert passes_differ(model, SEQUENCES)
    finally:
        torch.distributed.destroy_process_group()


def test_include_and_exclude_leave_the_other_layers_alone():
    for options in ({"include": "2"}, {"exclude": ["0*"]}):
        model = small_model()
        DropoutScheduler(model, "standard", 0.1, **options)
        assert (model[0].p, model[2].p) == (0.5, 0.1)


def test_stochastic_depth_ramps_over_the_blocks_also_for_a_second_scheduler():
    model = from_timm("vit_tiny_patch16_224", img_size=32, depth=5, drop_path_rate=0.1)()
    DropoutScheduler(model, "none", kind="stochastic_depth")
    DropoutScheduler(model, "standard", 0.4, kind="stochastic_depth")
    rates = [getattr(block.drop_path2, "drop_prob", 0) for block in model.blocks]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


def test_state_dict_restores_the_live_rate():
    first, model = DropoutScheduler(small_model(), "early", 0.4, 5), small_model()
    first.step()
    second = DropoutScheduler(model, "early", 0.4, 5)
    second.load_state_dict(first.state_dict())
    assert second.rate == model[0].p == pytest.approx(0.3)


def test_a_function_of_the_step_gives_the_rate():
    model, rates = small_model(), torch.tensor([0.25, 0, 0.75, 0.5, 0])
    scheduler = DropoutScheduler(model, schedule=lambda step: rates[step])
    for rate in rates[:-1].tolist():
        assert scheduler.rate == model[0].p == rate
        assert type(model[0].p) is float
        dropped = model[0](torch.ones(10_000)) == 0
        assert dropped.float().mean().item() == pytest.approx(rate, abs=0.03)
        scheduler.step()


def test_the_state_of_a_function_is_plain_and_fits_no_named_schedule():
    first, second = (DropoutScheduler(small_model(), lambda step: step / 10) for _ in range(2))
    first.set_step(3)
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert (second.rate, second.state_dict()) == (0.3, {"step": 3})
    named = DropoutScheduler(small_model(), "standard")
    for scheduler, other in ((first, named), (named, first)):
        with pytest.raises(ValueError, match="another schedule"):
            scheduler.load_state_dict(other.state_dict())


@pytest.mark.parametrize("rate", [-0.1, 1, float("nan"), None])
def test_a_function_must_give_a_rate_at_every_step(rate):
    scheduler = DropoutScheduler(small_model(), lambda step: rate if step else 0.1)
    with pytest.raises(ValueError, match=f"gave {rate} at step 1"):
        scheduler.step()


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: nn.Linear(2, 2), {}, "Add torch.nn.Dropout"),
        (lambda: nn.LSTM(2, 2), {}, "nothing to schedule"),
        (from_timm("resnet10t"), {"kind": "stochastic_depth"}, "drop_path_rate=0.1"),
        (small_model, {"include": "typo"}, "matches no"),
        (small_model, {"exclude": "*"}, "leave nothing"),
        (small_model, {"cutoff_step": 1}, "2 or more"),
        (small_model, {"cutoff_step": None}, "cutoff_step"),
        (small_model, {"schedule": "late", "cutoff_step": 0.2}, "number of updates"),
        (small_model, {"total_steps": 10}, "before the end"),
        (small_model, {"rate": 20}, "probability of dropping"),
        (small_model, {"schedule": "increasing"}, "total_steps"),
    ],
)
def test_it_never_silently_does_nothing(build, options, message):
    with pytest.raises(ValueError, match=message):
        DropoutScheduler(build(), **{"cutoff_step": 10} | options)


def test_the_library_loads_none_of_the_command_lines_packages():
    names = "DropoutScheduler, GradientStats, current_trial, measure_gradients"
    code = f"from early_late import {names}; import sys; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "torch" in modules
    assert not modules & {"hydra", "omegaconf", "tensorboard", "matplotlib", "pandas", "timm"}
