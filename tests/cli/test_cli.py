"""The command line: help, users' YAML, awkward paths, and refusals."""

import subprocess
from pathlib import Path

import pytest
import yaml
from helpers import COMMAND, TINY, prepared, summary
from hypothesis import given
from hypothesis import strategies as st

from early_late.config.compose import Composer
from early_late.config.overrides import quote_text


def test_cfg_job_prints_the_config_also_between_overrides():
    printed = subprocess.check_output(
        [*COMMAND, "train", "seed=3", "--cfg", "job", "schedule=late"]
    )
    config = yaml.safe_load(printed)
    assert (config["seed"], config["schedule"]["name"], config["epochs"]) == (3, "late", 12)


def test_cfg_job_has_the_defaults_of_a_table(run):
    config = yaml.safe_load(run("train", "dataset=table", "--cfg", "job"))
    assert config["model"]["depth"] == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Start with a command"),
        ("train --epochs 3", "key=value"),
        ("train epochs", "key=value"),
        ("train epoch=3", "Did you mean epochs?"),
        ("train lr=0.1", "Did you mean optimizer.lr?"),
        ("train +typo=1", "Unknown key typo"),
        ("train +dropout.typo=1", "Unknown key dropout.typo"),
        ("train +model.typo=1", "typo"),
        ("train model=resnet", "Use one of"),
        ("train schedule=erly", "early"),
        ("train schedule=null", "Config group"),
        ("train ~schedule", "schedule"),
        ("train schedule.shape=square", "linear, constant, cosine"),
        ("train epochs=many", "epochs"),
        ("train epochs=1.5", "epochs"),
        ("train epochs=0", "above 0"),
        ("train model.width=wide", "model.width"),
        ("train optimizer.lr=nan", "optimizer.lr"),
        ("train optimizer.lr=0,1", "use a point"),
        ("train dropout.rate=1", "probability of dropping"),
        ("train dropout.rate=20", "probability of dropping"),
        ("train schedule.cutoff_epoch=12", "past the end"),
        ("train schedule.cutoff_epoch=0.001", "too short"),
        ("train warmup_epochs=12", "below epochs"),
        ("train model=linear", "nothing to schedule"),
        ("train dropout.kind=stochastic_depth", "nothing to schedule"),
        ("train dropout.exclude=[typo]", "matches no"),
        ("train model=timm", "model.name"),
        ("train model=timm model.name=resnet81", "resnet18"),
        ("train model._target_=nowhere.Net", "working folder"),
        ("train model._target_=os.system", "part of Python"),
        ("train dataset=folder", "dataset.root"),
        ("train dataset.root=photos", "dataset=folder"),
        ("train device=cuda:99", "absent"),
        ("train model.depth=10000000", "limit of 2,000"),
        ("train model=swin_femto model.depths=[2,2,10000000,2]", "limit of 2,000"),
        ("train model.width=300000", "Cannot build"),
        ("train dataset=folder dataset.root=. dataset.image_size=100000", "4,096"),
        ("train threads=100000", "4,096"),
        ("train hydra.job.chdir=true", "chdir"),
        ("train device=tpu", "unknown"),
        ("train output_dir=/dev/null/out", "output_dir"),
        ("train study=rate", "early-late sweep"),
        ("train hydra/launcher=submitit_slurm", "Add -m"),
        ("train -m schedule.cutoff_epoch=1,20", "past the end"),
        ("train -m seed=range(100000)", "10,000"),
        ("sweep study.key=batch_size study.values=[64,70000]", "60,000"),
        ("sweep schedule=late", "study=late"),
        ("sweep study.values=[1,12]", "past the end"),
        ("sweep study.values=[]", "study.values"),
        ("sweep study=rate study.values=[0.1,20]", "probability"),
        ("sweep study=kind study.values=[stochastic_depth]", "nothing to schedule"),
        ("sweep study.seeds=0", "study.seeds"),
        ("sweep dropout.rate=0", "every arm"),
        ("sweep model=linear", "nothing to schedule"),
        ("sweep device=cuda:99", "absent"),
        ("sweep study.values=[1] output_dir=/dev/null/out", "output_dir"),
        ("train dropout=0.2", "dropout.rate=0.2"),
        ("train -m seed=0, 1", "Cannot read"),
        ("sweep study=kind schedule.cutoff_epoch=20", "past the end"),
        ("sweep -m", "train only"),
        ("report nowhere", "not a folder"),
        ("report .", "no runs"),
        ("evaluate .", "not a run"),
        ("prune", "one folder or more"),
    ],
)
def test_bad_input_is_refused(refused, command, message):
    assert message in refused(*command.split())


def test_defaults_adapt_to_a_short_run_on_a_small_set():
    run = prepared("dataset.train_size=100", "epochs=3")
    assert (run.batch_size, run.total_steps, run.cutoff_step) == (100, 3, 2)
    assert prepared("dataset.train_size=100", "epochs=1", "schedule=none").probe_steps == {0}


@pytest.mark.parametrize("path", ["my runs/été (1)", "~/a=b, it's #2 & [3]"])
def test_awkward_paths_just_work(run, monkeypatch, tmp_path, path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run("train", *TINY, f"output_dir={path}")
    assert summary(Path(path).expanduser())["status"] == "finished"
    assert "Training recorded" in run("evaluate", path)


@given(st.text("ab é~[(='#&,\\\"/ .1", min_size=1).filter(lambda text: text[0] not in "'\""))
def test_any_path_survives_the_override_grammar(path):
    assert Composer([quote_text(f"output_dir={path}")]).config().output_dir == path


def test_multirun_expands_as_hydra_does():
    expand = Composer([]).expand
    jobs = expand(["a=1,2", "b=[1,2]", "c=range(2)"])
    assert jobs == [[f"a={a}", "b=[1,2]", f"c={c}"] for a in (1, 2) for c in (0, 1)]
    assert expand(["optimizer=glob(sgd*)"]) == [["optimizer=sgd"], ["optimizer=sgd_momentum"]]


EXPERIMENT = "defaults:\n  - override /schedule: late\nepochs: 5\n"


@pytest.mark.parametrize(
    ("file", "text", "name", "overrides"),
    [
        ("experiment/mine.yaml", f"# @package _global_\n{EXPERIMENT}", None, ["experiment=mine"]),
        (
            "experiment/mine.yaml",
            f"\ufeff# @package _global_\r\n{EXPERIMENT}",
            None,
            ["+experiment=mine"],
        ),
        ("experiment/overfit.yml", EXPERIMENT, None, ["experiment=overfit"]),
        ("config.yaml", "schedule: late\nschedule.cutoff_epoch: 1\nepochs: 5\n", None, []),
        ("config.yaml", "defaults: [override schedule: late]\nepochs: 5", None, []),
        (
            "config.yaml",
            "schedule: {name: early}\nmodel: {_target_: a.B, x: 1}\nepochs: 5",
            None,
            ["schedule=late", "model=mlp"],
        ),
        ("mine.yaml", "defaults: [config, _self_, override schedule: late]\nepochs: 5", "mine", []),
    ],
)
def test_a_users_own_yaml(file, text, name, overrides):
    path = Path("my conf") / file
    path.parent.mkdir(parents=True)
    path.write_text(text, encoding="utf-8")
    config = Composer(overrides, Path("my conf"), name).config()
    assert (config.epochs, config.schedule.name, config.model["width"]) == (5, "late", 32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"epochs: 3\n  seed: [", "line 2"),
        (b"epochs: \xe9", "UTF-8"),
        (b"epocs: 3", "epochs"),
        (b"schedule: no", "schedule"),
        (b"schedule: null", "schedule"),
        (b"defaults: [config, _self_, override schedule: null]", "schedule"),
        (b"- 1", "key: value"),
    ],
)
def test_broken_yaml_is_refused(refused, content, message):
    Path("config.yaml").write_bytes(content)
    assert message in refused("train", "--config-dir", ".")
