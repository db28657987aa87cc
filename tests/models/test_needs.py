"""A model gets the inputs and targets that it was written for, or the user is told."""

import pytest
import torch
from helpers import PENGUINS, assert_same_run, prepared, summary, write_module

import early_late

CODE = """
import torch
from torch import nn

def shares():
    x = torch.randn(500, 4)
    return torch.utils.data.TensorDataset(x, torch.sigmoid(2 * x[:, :2]))

def net(last):
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 2), getattr(nn, last)())

def texts():
    texts = [torch.randint(1, 21, (n,)).tolist() for n in torch.randint(4, 12, (400,)).tolist()]
    return [{"input_ids": t, "attention_mask": [1] * len(t), "label": t[-1] % 2} for t in texts]

def tokens(**entries):
    extras = {name: eval(value) for name, value in entries.items()}
    return [{"input_ids": ids, **extras} for ids in torch.randint(40, (60, 8))]

def gpt(kind):
    import transformers
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, pad_token_id=49)
    return getattr(transformers, kind)(config)

def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
    heads = dict(num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads, output_router_logits=True))

class SeesTheFuture(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        nn.init.zeros_(self.attention.out_proj.weight)

    def forward(self, ids):
        x = self.tokens(ids)
        return self.head(x + self.attention(x, x, x)[0])
"""
PLAIN = ["schedule=none", "gde.enabled=false"]


def parts(dataset, model):
    module = write_module(CODE)
    return [f"dataset._target_={module}.{dataset}", f"model._target_={module}.{model}", *PLAIN]


def test_a_bounded_model_reaches_its_targets(run):
    options = [*parts("shares", "net"), "epochs=30", "batch_size=32", "optimizer.lr=0.01"]
    assert "bounded" in run("train", *options, "+model.last=Sigmoid", "output_dir=run")
    assert summary("run")["test_mse"] < 0.001
    x = 0.5 * torch.randn(50, 4)
    predicted = torch.as_tensor(early_late.load_run("run").predict(x))
    assert torch.allclose(predicted, torch.sigmoid(2 * x[:, :2]), atol=0.05)
    assert prepared(*options, "+model.last=Identity").data.targets[0].std() == pytest.approx(
        1, 0.01
    )


def test_scale_targets_leaves_classes_alone(run):
    for value in ("true", "false"):
        run("train", *PENGUINS, f"dataset.scale_targets={value}", f"output_dir={value}")
    assert_same_run("true", "false")


def test_texts_are_padded_with_the_models_own_id(run):
    options = [*parts("texts", "gpt"), "+model.kind=GPT2ForSequenceClassification"]
    run("train", *options, "epochs=6", "batch_size=32", "optimizer.lr=0.01", "output_dir=run")
    assert summary("run")["test_accuracy"] > 97
    assert run("evaluate", "run")


def test_a_pad_id_reaches_a_function_that_takes_it_and_is_refused_where_nothing_does(refused):
    code = "def load(pad_id): return [([float(n)], n % 2) for n in range(pad_id)]"
    data = prepared(f"dataset._target_={write_module(code)}.load", "+dataset.pad_id=30").data
    assert len(data.train) + len(data.held_out) == 30
    assert "has no effect" in refused("train", "dataset.pad_id=3")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("completion_mask='torch.arange(8) // 4'", "ignores the items' completion_mask"),
        ("attention_mask='torch.ones(1, 8, 8)'", "one value a token"),
        ("labels='torch.full([8], -100)'", "no token counts"),
    ],
)
def test_an_entry_that_cannot_be_used_is_refused(refused, entry, message):
    options = [*parts("tokens", "gpt"), "+model.kind=GPT2LMHeadModel", f"+dataset.{entry}"]
    assert message in refused("train", *options, "task=language")


@pytest.mark.parametrize(
    ("model", "message"), [("mixtral", "aux_loss"), ("SeesTheFuture", "causal")]
)
def test_a_language_model_that_we_would_train_wrongly_is_refused(refused, model, message):
    assert message in refused("train", *parts("tokens", model))
