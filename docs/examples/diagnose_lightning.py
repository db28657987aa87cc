"""A diagnosis of a LightningModule."""

import lightning
import torch
from torch import nn

from early_late import diagnose
from early_late.integrations.lightning import DropoutCallback

torch.manual_seed(0)
data = {split: torch.randn(128, 4) for split in ("train", "validation", "test")}


class Module(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4))

    def losses(self, x):
        return (self.net(x) - x).square().mean(1)

    def training_step(self, batch):
        return self.losses(batch).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def train(trial):
    torch.manual_seed(trial.seed)
    module = Module(lr=0.03 * trial.lr_factor)
    callback = DropoutCallback(**trial.scheduler_arguments(module, total_steps=12))
    trainer = lightning.Trainer(max_steps=12, callbacks=[callback], barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(data["train"], batch_size=32, shuffle=True))
    return module.cpu().eval().losses(data[trial.split])


verdict = diagnose(train, higher_is_better=False, output_dir="outputs/lightning", max_runs=10)

assert verdict.regime and verdict.runs <= 10
