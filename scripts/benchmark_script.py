"""A user's training script, for the benchmark. With --plain, it uses nothing of early-late."""

import sys

import torch
from stock_models import dataset, mlp
from torch import nn

STEPS = 1000
is_plain = "--plain" in sys.argv
if not is_plain:
    from early_late import current_trial

    trial = current_trial()
torch.manual_seed(0 if is_plain else trial.seed)
x, y = dataset().tensors
model = mlp(x.shape[1], 2)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
if is_plain:  # one run of the benchmark's three drops throughout, and one for half of its steps
    dropping_steps = int(STEPS * float(sys.argv[-1]))
else:
    scheduler = trial.scheduler(model, STEPS)
for step in range(STEPS):
    if is_plain and step in (0, dropping_steps):
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.1 if step < dropping_steps else 0.0
    rows = torch.randint(len(y), (256,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
    optimizer.step()
    if not is_plain:
        scheduler.step()
loss = nn.functional.cross_entropy(model.eval()(x), y)
if not is_plain:
    trial.report(loss, higher_is_better=False)
