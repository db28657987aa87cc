"""Time early-late against the loops that people write by hand, on the default recipe.

    python scripts/benchmark.py [--seeds 10] [--parts steps sweep probe scaling]

A is the stock loop, and B a hand-tuned one. All use the same model, data, steps and evaluations.
Run it on an otherwise idle machine, and read the ratios rather than the seconds.
"""

import argparse
import json
import math
import multiprocessing
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

DATA = Path(__file__).parents[1] / "early_late/data/files/fashion14.npz"
EPOCHS, BATCH, STEPS_PER_EPOCH, RATE = 12, 256, 234, 0.1
STEPS = EPOCHS * STEPS_PER_EPOCH
ARMS = ["none", "standard", 0.04, 0.1, 0.4, 1, 2, 3, 6, 9]
DEFAULT_ARM = 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_model() -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for size in [196] + [32] * 5:
        layers += [nn.Linear(size, 32), nn.ReLU(inplace=True), nn.Dropout(0.0)]
    return nn.Sequential(*layers, nn.Linear(32, 10)).to(DEVICE)


def hand_written_steps(
    model: nn.Module, arm: str | float, batches: Iterator, fused: bool
) -> Iterator:
    """Yields after every training step."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, fused=fused or None)
    dropouts = [layer for layer in model.modules() if isinstance(layer, nn.Dropout)]
    warmup = STEPS // 6
    for step, (inputs, labels) in enumerate(batches):
        if isinstance(arm, str):
            rate = RATE * (arm == "standard")
        else:
            rate = RATE * max(0, 1 - step / (round(arm * STEPS_PER_EPOCH) - 1))
        if rate != dropouts[0].p:
            for layer in dropouts:
                layer.p = rate
        cosine = (1 + math.cos(math.pi * (step - warmup) / (STEPS - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 4e-3 * ((step + 1) / warmup if step < warmup else cosine)
        optimizer.zero_grad()
        cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()
        yield


def stock_batches() -> Iterator:
    from PIL import Image
    from torchvision import transforms

    with np.load(DATA) as arrays:
        images, labels = arrays["train_images"][:, 0], arrays["train_labels"]
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.33)])

    class Images(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(labels)

        def __getitem__(self, index: int) -> tuple[Tensor, int]:
            return transform(Image.fromarray(images[index])), int(labels[index])

    loader = torch.utils.data.DataLoader(Images(), BATCH, shuffle=True, drop_last=True)
    return (batch for _ in range(EPOCHS) for batch in loader)


def tensors() -> list[tuple[Tensor, Tensor]]:
    with np.load(DATA) as arrays:
        parts = [(arrays[f"{s}_images"], arrays[f"{s}_labels"]) for s in ("train", "test")]
    mean, std = float(parts[0][0].mean()), float(parts[0][0].std())
    return [
        (((torch.tensor(x) - mean) / std).to(DEVICE), torch.tensor(y).long().to(DEVICE))
        for x, y in parts
    ]


def tuned_batches(inputs: Tensor, labels: Tensor) -> Iterator:
    for _ in range(EPOCHS):
        for index in torch.randperm(len(labels), device=DEVICE).split(BATCH)[:STEPS_PER_EPOCH]:
            yield inputs.index_select(0, index), labels.index_select(0, index)


def tuned_worker(jobs: list[tuple[int, str | float]]) -> list[float]:
    """Whole runs of B, with both evaluations after every epoch. Returns their test accuracies."""
    torch.set_num_threads(1)
    splits, accuracies = tensors(), []
    for seed, arm in jobs:
        torch.manual_seed(seed)
        model = make_model()
        for step, _ in enumerate(
            hand_written_steps(model, arm, tuned_batches(*splits[0]), True), 1
        ):
            if step % STEPS_PER_EPOCH == 0:
                model.eval()
                with torch.inference_mode():
                    for inputs, labels in splits:
                        logits = torch.cat([model(chunk) for chunk in inputs.split(2048)])
                        cross_entropy(logits, labels).item()
                        accuracy = 100 * (logits.argmax(1) == labels).float().mean().item()
                model.train()
        accuracies.append(accuracy)
    return accuracies


def command(*arguments: str) -> tuple[float, float, list[dict]]:
    """Seconds, the peak memory of all its processes in MB, and the summaries of its runs."""
    import psutil

    with tempfile.TemporaryDirectory() as folder:
        started, peak = time.perf_counter(), 0
        words = [sys.executable, "-m", "early_late", *arguments]
        process = psutil.Popen(words, cwd=folder, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(p.memory_info().rss for p in [process, *process.children(True)])
                )
            with suppress(psutil.TimeoutExpired):
                process.wait(1)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise SystemExit(f"early-late {' '.join(arguments)} failed.")
        summaries = [json.loads(path.read_text()) for path in Path(folder).rglob("summary.json")]
    return seconds, peak / 1e6, summaries


def time_steps(_: int) -> None:
    from early_late.config.compose import Composer
    from early_late.data.load import load_data
    from early_late.training.cpu import cpu_settings
    from early_late.training.feed import Feed
    from early_late.training.loop import Trainer
    from early_late.training.prepare import prepare
    from early_late.training.world import World, pick_device

    run, world = prepare(Composer([]).config()), World(pick_device(DEVICE))
    torch.set_num_threads(1)
    with cpu_settings(run, world, 1):
        trainer = Trainer([run], Feed(run, load_data(run.config.dataset), world))
    batches = trainer.feed.training(0)
    stock = hand_written_steps(make_model(), DEFAULT_ARM, stock_batches(), False)
    tuned = hand_written_steps(make_model(), DEFAULT_ARM, tuned_batches(*tensors()[0]), True)

    def timed(step: object, *arguments: object) -> float:
        started = time.perf_counter()
        for _ in range(STEPS_PER_EPOCH):
            step(*arguments)
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - started

    a = b = ours = peak = 0.0
    square = torch.randn(256, 256, device=DEVICE)
    for _ in range(EPOCHS):  # in turns, so that a slow spell of the machine hits all three
        a, b = a + timed(next, stock), b + timed(next, tuned)
        with cpu_settings(run, world, 1):
            ours += timed(trainer.train_step, batches)
            peak = max(peak, STEPS_PER_EPOCH * 2 * 256**3 / timed(torch.mm, square, square))
    products = 2 * BATCH * (2 * 196 * 32 + 3 * (5 * 32 * 32 + 32 * 10))
    a, b, ours = (1000 * seconds / STEPS for seconds in (a, b, ours))
    print(f"One run's steps: A {a:.2f} ms, B {b:.2f} ms, early-late {ours:.2f} ms")
    print(f"  {a / ours:.1f}× A, {b / ours:.2f}× B")
    print(f"  the products alone: {1000 * products / peak:.2f} ms at {peak / 1e9:.0f} GFLOP/s")


def time_sweep(seeds: int) -> None:
    import joblib

    workers = joblib.cpu_count()
    jobs = [(seed, arm) for seed in range(seeds) for arm in ARMS]
    np.random.default_rng(0).shuffle(jobs)  # so that the workers get equal loads
    sweep = ("sweep", "gde.enabled=false", f"study.seeds={seeds}")
    before, memory, summaries = command(*sweep)
    started = time.perf_counter()
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        accuracies = pool.map(tuned_worker, [jobs[start::workers] for start in range(workers)])
    tuned = time.perf_counter() - started
    after = command(*sweep)[0]
    print(
        f"Sweep of {len(jobs)} runs: B {tuned:.0f} s, early-late {before:.0f} s and {after:.0f} s"
    )
    print(f"  {2 * tuned / (before + after):.2f}× B, in {memory:.0f} MB")
    theirs = statistics.mean(value for values in accuracies for value in values)
    ours = statistics.mean(summary["test_accuracy"] for summary in summaries)
    print(f"  mean test accuracy: B {theirs:.2f}, early-late {ours:.2f}")


def time_probe(_: int) -> None:
    trials = [command("train") for _ in range(3)]
    whole, _, (summary,) = sorted(trials, key=lambda trial: trial[0])[1]
    probe, loop = summary["probe_seconds"], summary["seconds"]
    print(f"Default train, median of 3: {whole:.1f} s, of which the probe {probe:.1f} s")
    print(f"  {probe / whole:.0%} of the command, {probe / loop:.0%} of its training loop")


def time_scaling(_: int) -> None:
    few, many = (command("sweep", "gde.enabled=false", f"study.seeds={n}") for n in (2, 20))
    print(f"2 seeds: {few[0]:.0f} s, {few[1]:.0f} MB. 20 seeds: {many[0]:.0f} s, {many[1]:.0f} MB")
    print(f"  {many[0] / few[0]:.1f}× the time, {many[1] / few[1]:.2f}× the memory")


PARTS = {"steps": time_steps, "sweep": time_sweep, "probe": time_probe, "scaling": time_scaling}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    print(f"{platform.machine()}, {DEVICE}, torch {torch.__version__}")
    for part in options.parts:
        PARTS[part](options.seeds)
