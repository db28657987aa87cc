"""Transformers' dict batches, on real models, against plain autograd on unpadded examples."""

import copy
from dataclasses import asdict, dataclass

import pytest
import torch
import transformers
from test_gradients import flat_gradient, naive_stats
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from early_late import measure_gradients

LENGTHS = [2, 9, 3, 1, 7, 4, 8, 2, 5]  # a single token leaves a causal model nothing to predict


def tiny_model(name, rate=0.0):
    torch.manual_seed(0)
    if name == "gpt2":
        rates = {"resid_pdrop": rate, "embd_pdrop": rate, "attn_pdrop": rate}
        config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, **rates)
        return transformers.GPT2LMHeadModel(config)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
    config = transformers.BertConfig(vocab_size=11, num_hidden_layers=1, **sizes, **rates)
    return transformers.BertForSequenceClassification(config)


def sentences():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 11, (length,), generator=generator) for length in LENGTHS]


def collate(name, rows, padding=0):
    ids = torch.nn.functional.pad(pad_sequence(rows, batch_first=True), (0, padding))
    labels = ids.masked_fill(ids == 0, -100) if name == "gpt2" else ids[:, 0] % 2
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
    return transformers.BatchEncoding(batch)


def cut(name, size, padding=0):
    rows = sentences()
    return [collate(name, rows[i : i + size], padding) for i in range(0, len(rows), size)]


def naive_gradient(name, model, rows):
    logits = [model(input_ids=row[None]).logits[0] for row in rows]
    if name == "gpt2":
        outputs, targets = torch.cat([x[:-1] for x in logits]), torch.cat([r[1:] for r in rows])
    else:
        outputs, targets = torch.stack(logits), torch.stack([row[0] % 2 for row in rows])
    return flat_gradient(model, cross_entropy(outputs, targets))


def from_logits(outputs, labels):
    if labels.ndim == 1:
        return cross_entropy(outputs.logits, labels)
    return cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize(("size", "padding"), [(1, 0), (4, 5), (9, 0)])
@pytest.mark.parametrize("loss_fn", [None, lambda outputs, _: outputs.loss, from_logits])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_neither_the_cut_nor_the_padding_matters(name, loss_fn, size, padding):
    model, rows = tiny_model(name), sentences()
    gradients = [naive_gradient(name, model, rows[i : i + 3]) for i in (0, 3, 6)]
    expected = naive_stats(gradients, naive_gradient(name, model, rows))
    measured = measure_gradients(model, loss_fn, cut(name, 3, padding), cut(name, size, padding))
    assert asdict(measured) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_the_mini_batches_drop_and_the_reference_does_not(name):
    model, batches = tiny_model(name, rate=0.3).train(), cut(name, 3)
    reference = naive_gradient(name, tiny_model(name), sentences())
    measured = measure_gradients(model, None, batches, batches)
    gradients = [flat_gradient(model, model(**batch).loss) for batch in batches]  # the same masks
    assert asdict(measured) == pytest.approx(naive_stats(gradients, reference), rel=1e-4)


def test_the_models_unused_loss_does_not_weigh_the_batches():
    def first_token(outputs, labels):
        return outputs.logits[:, 0].square().mean()

    model, [batch] = tiny_model("gpt2"), cut("gpt2", 9)
    rows = [{key: value[index, None] for key, value in batch.items()} for index in range(9)]
    whole = measure_gradients(model, first_token, rows, [batch])
    one_by_one = measure_gradients(model, first_token, rows, rows)
    assert asdict(one_by_one) == pytest.approx(asdict(whole), rel=1e-4)


def test_a_tuple_of_outputs_starts_with_the_loss():
    model, batches = tiny_model("bert"), cut("bert", 3)
    as_tuples = [{**batch, "return_dict": False} for batch in batches]
    expected = measure_gradients(model, None, batches, batches)
    assert measure_gradients(model, None, as_tuples, as_tuples) == expected


def test_a_dict_inside_a_pair_stays_one_argument():
    class TakesDict(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs["x"])

    model, plain = TakesDict(3, 2), torch.nn.Linear(3, 2)
    plain.load_state_dict(copy.deepcopy(model.state_dict()))
    pairs = [(torch.randn(4, 3), torch.randint(2, (4,))) for _ in range(2)]
    dicts = [({"x": x}, y) for x, y in pairs]
    expected = measure_gradients(plain, cross_entropy, pairs, pairs)
    assert measure_gradients(model, cross_entropy, dicts, dicts) == expected


def test_a_missing_loss_is_explained():
    ids = torch.ones(2, 3, dtype=torch.long)
    for loss_fn, batch, message in [
        (None, {"input_ids": ids}, "returned no loss"),
        (from_logits, {"input_ids": ids}, "no 'labels'"),
        (None, (ids, ids), "Give a loss_fn"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure_gradients(tiny_model("gpt2"), loss_fn, [batch], [batch])


class NanoGpt(torch.nn.Embedding):
    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        if targets is None:
            return logits, None
        return logits, cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


@dataclass(frozen=True)
class Tokens:
    idx: torch.Tensor
    targets: torch.Tensor


def sum_and_count(model, batch):
    count = (batch.targets >= 0).sum()
    return model(batch.idx, batch.targets)[1] * count, count


@pytest.mark.parametrize(
    ("form", "batch_loss"),
    [
        (lambda x, y: (x, y), lambda model, batch: model(*batch)[1]),
        (lambda x, y: transformers.BatchEncoding({"x": x, "y": y}), lambda m, b: m(b.x, b.y)[1]),
        (Tokens, sum_and_count),
    ],
)
def test_batch_loss_calls_the_model_on_the_batch_as_it_was_given(form, batch_loss):
    torch.manual_seed(0)
    model, (ids, targets) = NanoGpt(7, 7), torch.randint(7, (2, 8, 5))
    targets[:3, 2:] = -1
    pairs = list(zip(ids.split(3), targets.split(3), strict=True))
    gradients = [flat_gradient(model, model(*pair)[1]) for pair in pairs]
    expected = naive_stats(gradients, flat_gradient(model, model(ids, targets)[1]))
    with torch.inference_mode():  # autograd needs these copied, as another device would
        batches = [form(x.clone(), y.clone()) for x, y in pairs]
    measured = measure_gradients(model, None, batches, batches, batch_loss=batch_loss)
    assert measured.row() == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_every_wrong_way_to_call_such_a_model_names_batch_loss():
    ids = torch.ones(2, 3, dtype=torch.long)
    pair, named = (ids, ids), {"idx": ids, "targets": ids}
    for loss_fn, batch, batch_loss in [
        (None, pair, None),
        (None, named, None),
        (cross_entropy, named, None),
        (cross_entropy, pair, None),
        (lambda outputs, _: outputs[1], pair, None),
        (None, pair, lambda model, batch: model(*batch)),
        (cross_entropy, pair, lambda model, batch: model(*batch)[1]),
    ]:
        with pytest.raises(ValueError, match="batch_loss"):
            measure_gradients(NanoGpt(7, 7), loss_fn, [batch], [batch], batch_loss=batch_loss)
