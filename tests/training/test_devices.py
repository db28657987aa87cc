"""Device placement, on fake tensors, which need no GPU but refuse to mix devices."""

import sys

import pytest
import torch
from helpers import TINY, first_batch, prepared, trainer_of
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from early_late.data.run_data import load_data
from early_late.training.batches import Loader
from early_late.training.devices import Ranks, process_settings

# Autograd would start a real CUDA device's threads, so the fake tensors live on this one.
ELSEWHERE = Ranks(torch.device("meta"))


@pytest.mark.parametrize(
    "options",
    [
        "model=mlp label_smoothing=0.1",
        "model=mlp augment.mixup=1",
        "model=mlp dropout.kind=drop_connect",
        "model=cnn dropout.kind=input augment.crop=true augment.flip=true augment.erase=0.5",
        "model=cnn augment.cutmix=1 accumulation_steps=2 clip_grad_norm=1",
        "model=vit_micro model.depth=2 dropout.kind=stochastic_depth",
    ],
)
def test_a_step_keeps_every_tensor_on_the_device(monkeypatch, options):
    monkeypatch.setattr("early_late.base.randomness.seed_torch", lambda *_: None)
    run = prepared(*TINY, *options.split(), "gde.enabled=false")
    # A fused optimizer refuses this device.
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    trainer = trainer_of(run, ranks=ELSEWHERE)
    batch = first_batch(trainer.loader)  # augmentation needs real numbers
    with FakeTensorMode(allow_non_fake_inputs=True):
        trainer.train_step(batch)
        with pytest.raises(RuntimeError, match="device"):  # so a stray tensor would have shown
            trainer.train_step([(torch.zeros(x.shape), y) for x, y in batch])
    assert {p.device.type for p in trainer.model.parameters()} == {"meta"}


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_a_run_makes_its_gpu_the_current_one_and_allows_tf32_if_asked(monkeypatch, precision):
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    with process_settings(torch.device("cuda", 3), precision, None):
        assert current == [torch.device("cuda", 3)]
        assert torch.backends.cuda.matmul.allow_tf32 == (precision == "tf32")
    assert not torch.backends.cuda.matmul.allow_tf32


class Copies(TorchFunctionMode):
    """Notes whether each copy to a device is waited for, and leaves the tensor where it is."""

    def __init__(self):
        super().__init__()
        self.non_blocking = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.to and isinstance(args[1], torch.device):
            self.non_blocking.append(kwargs.get("non_blocking", False))
            return args[0]
        return func(*args, **kwargs)


@pytest.mark.parametrize("device", ["mps", "cuda"])
def test_only_copies_to_cuda_are_not_waited_for(device):
    run = prepared(*TINY)
    loader = Loader(run, load_data(run.config.dataset), Ranks(torch.device(device)))
    with Copies() as copies:
        first_batch(loader)
    assert any(copies.non_blocking) == (device == "cuda")
