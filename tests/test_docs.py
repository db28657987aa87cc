"""The docs' examples run, the tutorial works as written, and every metric is explained."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from helpers import ROOT, TINY, prepared, summary, trainer_of, write_images
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from early_late.data.datasets import FILES
from early_late.store.folder import GRADIENT_COLUMNS, columns_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
SMALL = ["dataset.train_size=256", "batch_size=64", "gde.batches=2"]
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
BLOCKS = re.findall(BLOCK, TEXT)
# A block that starts with a file's name is that file.
FILE_BLOCKS = {m[1]: code for _, code in BLOCKS if (m := re.match(r"# (\S+\.(?:py|yaml))\n", code))}
PROGRAMS = [code for kind, code in BLOCKS if kind == "python" and code not in FILE_BLOCKS.values()]
PROGRAMS += [path.read_text() for path in sorted(ROOT.glob("docs/examples/*.py"))]
SHELL = "\n".join(code for kind, code in BLOCKS if kind == "sh").replace("\\\n", " ")
WRITTEN = re.findall(r"(?:^early-late|^scripts/run.sh|-m early_late) ([^#\n]*)", SHELL, re.M)
COMMANDS = sorted({" ".join(command.split()) for command in WRITTEN})


def write_reviews_and_encoder(name):
    """A folder with the name of the hub's model takes its place, which may be out of reach."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *"abcdefghij"]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(name)
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=24, intermediate_size=24, num_hidden_layers=1
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(name)
    rng, labels = np.random.default_rng(0), ["good", "bad"] * 200
    texts = [" ".join([label, *rng.choice(words[7:], rng.integers(3, 9))]) for label in labels]
    pd.DataFrame({"text": texts, "label": labels}).to_csv("reviews.csv", index=False)


@pytest.mark.parametrize("program", PROGRAMS, ids=range(len(PROGRAMS)))
def test_python_examples_run(program):
    exec(program, {"__name__": "example"})  # each ends in its own assertion


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_run(run, monkeypatch, tmp_path, command):
    """Those that would train go as far as a dry run, which checks them and times real steps."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setattr(sys, "argv", ["early-late"])
    for name, code in FILE_BLOCKS.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(code)
    shutil.copy(FILES / "penguins.csv", "birds.csv")
    write_images("photos", 125 if "diagnose" in command else 20)
    Path("corpus.txt").write_text(" ".join(map(str, range(2000))))
    np.savez(
        "fields.npz",
        x=np.random.default_rng(0).normal(size=(40, 2, 4, 4)),
        y=np.random.default_rng(1).normal(size=(40, 1, 4, 4)),
    )
    words = shlex.split(command)
    if root := re.search(r"dataset.root=(\S*imagenet)", command):
        for split in ("train", "val"):
            write_images(f"{root[1]}/{split}", 4)
        words += ["dataset.image_size=32", "dataset.train_size=null", "model.depth=1"]
    if "model.name=" in command:
        words += (
            ["batch_size=4", "dataset.image_size=32"] if "photos" in command else ["batch_size=4"]
        )
    if "vit.pth" in command:
        small = ["dataset.root=imagenet", "dataset.image_size=32", "model.depth=1"]
        model = trainer_of(prepared("experiment=paper_basic", *small)).model
        torch.save(model.state_dict(), "vit.pth")
    if "model.pretrained=true" in command:  # the hub may be out of reach
        create = timm.create_model
        monkeypatch.setattr(
            timm, "create_model", lambda name, pretrained, **more: create(name, **more)
        )
    if "outputs/late" in command and "schedule=late" not in command:
        run("train", *TINY, "output_dir=outputs/late")
    if "report outputs/control" in command:
        for schedule in ("none", "early"):
            run("train", *TINY, f"schedule={schedule}", f"output_dir=outputs/control/{schedule}")
    if "reviews.csv" in command:
        write_reviews_and_encoder(re.search(r"tokenizer=(\S+)", command)[1])
        run(*words, "optimizer.lr=0.01", "output_dir=reviews")
        assert summary("reviews")["test_accuracy"] > 90
    elif words[0] in ("train", "sweep", "diagnose") and "--cfg" not in words:
        assert "runs to train" in run(words[0], "dry_run=true", *words[1:])
    else:
        assert run(*words)


def train_with_edit(diff, words):
    """Applies the tutorial's edit to a copy of the package, which `python -m` then finds first."""
    for folder in ("early_late", "conf"):
        shutil.copytree(ROOT / folder, folder)
    old, new = (line[1:] for line in diff.splitlines())
    path = Path(re.search(r"In `(early_late/\S+)`", TUTORIAL)[1])
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    subprocess.run([sys.executable, "-m", "early_late", *words], check=True)


def test_the_tutorial_works_in_order(run, no_launcher):
    diff = None
    for kind, code in re.findall(BLOCK, TUTORIAL):
        if kind == "diff":
            diff = code
            continue
        program, *words = shlex.split(code)
        if program == "tensorboard":
            tags = EventAccumulator(words[-1]).Reload().Tags()["scalars"]
            assert {"accuracy/test", "gradients/gde", "schedule/dropout_rate"} <= set(tags)
        elif diff:
            train_with_edit(diff, [*words, *SMALL])
        elif words[0] == "sweep":
            fewer = "study.probe_points=8" if "study=gradients" in words else "study.values=[1,2]"
            run(*words, *SMALL, "study.seeds=2", fewer)
        else:
            run(*words, *SMALL)

    named = re.findall(r"`(outputs/\S+)`", TUTORIAL)
    assert named and [name for name in named if not Path(name).exists()] == []
    first, edited = (
        pd.read_csv(f"outputs/{name}/epochs.csv")["dropout_rate"] for name in ("first", "edited")
    )
    assert (edited[:2] < first[:2]).all() and not first[2:].any()


def test_every_metric_is_explained():
    names = [*GRADIENT_COLUMNS, *columns_of("epochs.csv", prepared().metrics)]
    assert [name for name in names if f"`{name}`" not in TEXT] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [h.lower().replace(" ", "-") for h in headings], (page, anchor)
