"""Does DropoutScheduler end all dropping in other people's models, or say that it cannot?

    python scripts/check_architectures.py [timm] [transformers]

Each model is built small, with every rate above 0. It gets early dropout and early stochastic
depth, and two training passes after the cutoff must be equal. It takes a few minutes.
"""

import inspect
import sys
import warnings
from collections import Counter

import timm
import torch
import transformers

from early_late import DropoutScheduler

TIMM = """beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny
convmixer_768_32 convnext_atto convnextv2_atto crossvit_tiny_240 cspresnet50 davit_tiny
deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68 edgenext_xx_small efficientformer_l1
efficientformerv2_s0 efficientnet_b0 efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8
focalnet_tiny_srf gcvit_xxtiny ghostnet_050 gmlp_ti16_224 hgnetv2_b0 hiera_tiny_224
inception_next_atto levit_128s mambaout_femto maxvit_pico_rw_256 mixer_s32_224
mobilenetv3_small_050 mobilenetv4_conv_small mobilevit_xxs mvitv2_tiny nest_tiny nf_resnet26
pit_ti_224 poolformer_s12 pvt_v2_b0 regnety_002 repvgg_a0 resnet18 resnetv2_50 rexnet_100
sequencer2d_s swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 tiny_vit_5m_224
twins_svt_small visformer_tiny vit_tiny_patch16_224 xcit_nano_12_p16_224"""
TEXT = """albert bart bert big_bird biogpt bloom codegen convbert ctrl data2vec-text deberta
deberta-v2 distilbert electra ernie esm falcon flaubert fnet gemma gemma2 gpt2 gpt_bigcode gpt_neo
gpt_neox gptj llama longformer mbart mistral mobilebert modernbert mpnet mpt olmo opt pegasus phi
phi3 qwen2 qwen3 roberta roformer stablelm starcoder2 t5 xglm xlm xlm-roberta xlnet"""
VISION = "beit convnext deit dinov2 segformer swin vit"
SPEECH = "hubert wav2vec2 wav2vec2-conformer wavlm"
SMALL = {
    ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "n_layer"): 2,
    ("intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff"): 64,
}


def from_timm(name):
    for rates in (
        ("drop_rate", "drop_path_rate", "attn_drop_rate"),
        ("drop_rate", "drop_path_rate"),
    ):
        try:
            model = timm.create_model(name, num_classes=5, **dict.fromkeys(rates, 0.2))
            break
        except TypeError:
            continue
    else:
        model = timm.create_model(name, num_classes=5, drop_rate=0.2)
    return model, {"x": torch.randn(2, *model.pretrained_cfg["input_size"])}


def from_transformers(name):
    config = transformers.AutoConfig.for_model(name)
    for key, value in list(vars(config).items()):
        if "drop" in key and type(value) in (int, float) and value < 1:
            setattr(config, key, 0.2)
        for keys, small in SMALL.items():
            if key in keys and type(value) is int and name not in VISION.split():
                setattr(config, key, min(value, small))
    if name in SPEECH.split():
        config.apply_spec_augment = False  # masks the input, and is no dropout
    if name == "esm":
        config.vocab_size, config.pad_token_id = 33, 1
    model = transformers.AutoModel.from_config(config)
    if name in VISION.split():
        return model, {"pixel_values": torch.randn(2, 3, 224, 224)}
    if name in SPEECH.split():
        return model, {"input_values": torch.randn(2, 2000)}
    inputs = {"input_ids": torch.randint(5, 30, (2, 8))}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model, inputs


@torch.no_grad()
def outcome(model, inputs):
    def outputs():
        result = model(**inputs) if "x" not in inputs else model(inputs["x"])
        return result if torch.is_tensor(result) else result[0]

    for parameter in model.train().parameters():  # several start with branches of zero
        parameter.add_(torch.randn_like(parameter) if not parameter.any() else 0, alpha=0.02)
    schedulers = []
    for kind in ("dropout", "stochastic_depth"):
        try:
            schedulers.append(DropoutScheduler(model, "early", 0.5, 2, kind=kind))
        except ValueError:
            schedulers.append(DropoutScheduler(model, "none", kind=kind))
    try:
        for _ in range(3):
            outputs()
            for scheduler in schedulers:
                scheduler.step()
    except ValueError as error:
        return f"refused: {str(error).splitlines()[0]}"
    return "off" if torch.equal(outputs(), outputs()) else "STILL DROPS"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    libraries = {
        "timm": (from_timm, TIMM.split()),
        "transformers": (from_transformers, f"{TEXT} {VISION} {SPEECH}".split()),
    }
    failed = False
    for library in sys.argv[1:] or libraries:
        build, names = libraries[library]
        counts = Counter()
        for name in names:
            torch.manual_seed(0)
            result = outcome(*build(name))
            counts[result.partition(":")[0]] += 1
            print(f"{name}: {result}", flush=True)
        print(f"{library}: {dict(counts)}")
        failed = failed or "STILL DROPS" in counts
    sys.exit("Some models still drop, without a message." if failed else 0)
