"""A diagnosis of a model that the Transformers Trainer trains."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from early_late import diagnose
from early_late.integrations.transformers import DropoutCallback

torch.manual_seed(0)
data = {
    split: [{"input_ids": ids, "labels": int(ids[0] % 2)} for ids in torch.randint(9, (32, 3))]
    for split in ("train", "validation", "test")
}


def train(trial):
    torch.manual_seed(trial.seed)
    config = BertConfig(vocab_size=9, hidden_size=24, intermediate_size=24, num_hidden_layers=1)
    model = BertForSequenceClassification(config)
    arguments = TrainingArguments(
        "out",
        seed=trial.seed,
        learning_rate=0.003 * trial.lr_factor,
        max_steps=8,
        save_strategy="no",
        report_to=[],
    )
    callback = DropoutCallback(**trial.scheduler_arguments(model, total_steps=8))
    trainer = Trainer(model, arguments, train_dataset=data["train"], callbacks=[callback])
    trainer.train()
    logits, labels, _ = trainer.predict(data[trial.split])
    return torch.nn.functional.cross_entropy(
        torch.tensor(logits), torch.tensor(labels), reduction="none"
    )


verdict = diagnose(train, higher_is_better=False, output_dir="outputs/bert", max_runs=10)

assert verdict.regime and verdict.runs <= 10
