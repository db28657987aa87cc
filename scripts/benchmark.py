"""Time early-late's commands against B, the hand-tuned loop in hand_written.py.

    python scripts/benchmark.py [--parts sweep train probe ...] [--work mlp cnn ...]

Both sides have the same model, data, steps and evaluations. It needs the dev extra, and takes an
hour or two. Run it on an idle machine, and read the ratios rather than the seconds.
"""

import argparse
import json
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import joblib
import psutil
import torch
from benchmark_library import time_library
from benchmark_work import (
    ENVIRONMENT,
    SCRIPTS,
    WORK,
    recipe_of,
    runs_of_sweep,
    time_b,
    write_arrays,
    write_colour_images,
    write_images,
    write_table,
)
from hand_written import DEVICE

from early_late.config.compose import Composer
from early_late.training.prepare import prepare

AS_IN_B = ("gde.enabled=false", "precision=fp32")
WORKERS = joblib.cpu_count() if DEVICE == "cpu" else torch.cuda.device_count()


def memory_of(process: psutil.Process, exact: bool) -> int:
    """`exact` counts pages that processes share only once. It is too slow to use while timing."""
    processes = [process, *process.children(recursive=True)]
    if exact and psutil.LINUX:
        return sum(each.memory_full_info().pss for each in processes)
    return sum(each.memory_info().rss for each in processes)


def command(*arguments: str, exact_memory: bool = False) -> tuple[float, float, list[dict]]:
    """Seconds, the peak memory of all its processes in MB, and the summaries of its runs."""
    with tempfile.TemporaryDirectory() as folder:
        started, peak = time.perf_counter(), 0
        words = [sys.executable, "-m", "early_late", *arguments]
        process = psutil.Popen(words, cwd=folder, stdout=subprocess.DEVNULL, env=ENVIRONMENT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, memory_of(process, exact_memory))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise SystemExit(f"early-late {' '.join(arguments)} failed.")
        summaries = [json.loads(path.read_text()) for path in Path(folder).rglob("summary.json")]
    return seconds, peak / 1e6, summaries


def time_sweep(name: str, root: str) -> None:
    work = WORK[name]
    words = work.words(root, work.sweep, *AS_IN_B)
    runs = runs_of_sweep(words)
    before, memory, summaries = command("sweep", *words)
    theirs, their_loss = time_b(recipe_of(runs, work.evaluation_size), WORKERS, threads=1)
    after = command("sweep", *words)[0]  # a shared machine's speed drifts
    our_loss = statistics.mean(summary["test_loss"] for summary in summaries)
    print(
        f"sweep, {name}: {len(summaries)} runs of {runs[0].total_steps:,} steps, "
        f"{memory:,.0f} MB, {before:.1f} s, B {theirs:.1f} s, again {after:.1f} s: "
        f"{theirs / statistics.mean([before, after]):.2f}× B. "
        f"Mean test loss {our_loss:.3f}; B {their_loss:.3f}"
    )


def time_train(name: str, root: str) -> None:
    """One run of that sweep, where starting up weighs most. B gets the same threads."""
    work = WORK[name]
    words = work.words(root, work.sweep, *AS_IN_B)
    words = [word for word in words if not word.startswith("study.")]
    ours, _, [summary] = command("train", *words)
    recipe = recipe_of([prepare(Composer(words).config())], work.evaluation_size)
    theirs, _ = time_b(recipe, 1, summary["threads"])
    print(f"train, {name}: {ours:.1f} s; B {theirs:.1f} s: {theirs / ours:.2f}× B")


def time_probe(name: str, root: str) -> None:
    whole, _, [summary] = command("train", *WORK[name].words(root))
    probe = summary["probe_seconds"]
    print(f"probe, {name}: {probe:.1f} s of a default train's {whole:.1f} s, {probe / whole:.0%}")


def time_two_at_once() -> None:
    for model in ("model=cnn", "model=vit_micro epochs=1"):
        words = ["train", *model.split()]
        alone = command(*words)[0]
        with ThreadPoolExecutor() as pool:
            together = max(result[0] for result in pool.map(command, *([w] * 2 for w in words)))
        print(f"Two of {model}: {together:.1f} s; one {alone:.1f} s: {together / alone:.2f}×")


def time_script() -> None:
    """A study of a script, against the same runs of it without early-late, one a core."""
    script = [sys.executable, str(SCRIPTS / "benchmark_script.py")]
    ours, _, summaries = command("sweep", "study.seeds=7", "study.shares=[0.5]", "--", *script)
    plain = [[*script, "--plain", share] for share in ("0", "1", "0.5") * 7]
    run = partial(subprocess.run, env=ENVIRONMENT | {"OMP_NUM_THREADS": "1"}, check=True)

    def seconds_of(words: list[str]) -> float:
        started = time.perf_counter()
        run(words)
        return time.perf_counter() - started

    started = time.perf_counter()
    with ThreadPoolExecutor(WORKERS) as pool:
        each = statistics.mean(pool.map(seconds_of, plain))
    theirs = time.perf_counter() - started
    extra = statistics.mean(summary["seconds"] for summary in summaries) - each
    print(
        f"script: {len(summaries)} trials, {ours:.1f} s; without us {theirs:.1f} s: "
        f"{theirs / ours:.2f}×. A trial's process takes {extra:+.2f} s beyond {each:.1f} s"
    )


def time_scaling() -> None:
    few, many = (command("sweep", "gde.enabled=false", f"study.seeds={n}") for n in (2, 20))
    print(f"2 seeds: {few[0]:.0f} s, {few[1]:.0f} MB. 20 seeds: {many[0]:.0f} s, {many[1]:.0f} MB")
    print(f"  {many[0] / few[0]:.1f}× the time, {many[1] / few[1]:.2f}× the memory")


def measure_streaming() -> None:
    for count in (2000, 20_000):
        with tempfile.TemporaryDirectory() as root:
            write_images(Path(root, "images"), count)
            options = "model=mlp dataset.image_size=96 gde.enabled=false epochs=2 batch_size=64"
            words = WORK["folder"].words(root, options)
            memory = command("train", *words, exact_memory=True)[1]
        print(f"Streaming {count:,} images: {memory:.0f} MB")


def time_report() -> None:
    """Ten arms, with one real run's files under 10 and under 100 seeds."""
    with tempfile.TemporaryDirectory() as root:
        command("train", "dataset.train_size=1024", f"output_dir={root}/run")
        description = json.loads(Path(root, "run/identity.json").read_text())
        for count in (100, 1000):
            for index in range(count):
                copy = Path(shutil.copytree(f"{root}/run", f"{root}/{count}/{index}"))
                description["identity"] |= {"seed": index // 10, "optimizer.lr": 1 + index % 10}
                (copy / "identity.json").write_text(json.dumps(description))
            print(f"Report on {count:,} runs: {command('report', f'{root}/{count}')[0]:.1f} s")


FOR_EACH_WORK = {"sweep": time_sweep, "train": time_train, "probe": time_probe}
OTHER_PARTS = {
    "together": time_two_at_once,
    "script": time_script,
    "library": time_library,
    "scaling": time_scaling,
    "streaming": measure_streaming,
    "report": time_report,
}

if __name__ == "__main__":
    parts = [*FOR_EACH_WORK, *OTHER_PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    options = parser.parse_args()
    print(f"{platform.machine()}, {DEVICE}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as root:
        if "folder" in options.work:
            write_images(Path(root, "images"), 2500)
        write_table(Path(root, "table.csv"))
        write_arrays(Path(root, "arrays.npz"))
        write_colour_images(Path(root, "colour.npz"))
        for part in options.parts:
            if part in OTHER_PARTS:
                OTHER_PARTS[part]()
                continue
            for name in options.work:
                FOR_EACH_WORK[part](name, root)
