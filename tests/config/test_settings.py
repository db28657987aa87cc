"""No setting is ignored: it takes effect, or it is refused."""

import json
import logging
import os
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from helpers import COMMAND, PENGUINS, TINY, plan_of, prepared, summary, write_module

from early_late.config.compose import Composer
from early_late.launch.launcher import choose_launcher
from early_late.training import prepare


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("file", "text", "key"),
    [
        ("config.yaml", "schedule: late\nschedule:\n  cutoff_epoch: 4", "schedule"),
        ("config.yaml", "optimizer:\n  lr: 1\n  lr: 2", "lr"),
        ("experiment/mine.yaml", "epochs: 3\n'epochs': 4", "epochs"),
        ("study/mine.yaml", "seeds: 3\nseeds: 4", "seeds"),
    ],
)
def test_a_key_that_stands_twice_is_refused(refused, file, text, key):
    write(f"conf/{file}", text)
    message = refused("train", "--config-dir", "conf")
    assert f"conf/{file}" in message
    assert f"duplicate key {key}" in message


@pytest.mark.parametrize(("text", "word"), [("defaults: 3", "list"), ("0.5: 1", "0.5")])
def test_a_file_of_another_form_is_refused(refused, text, word):
    write("conf/config.yaml", text)
    assert word in refused("train", "--config-dir", "conf")


def test_a_key_that_stands_both_nested_and_in_full_is_refused(refused):
    write("conf/config.yaml", "dropout.rate: 0.2\ndropout:\n  rate: 0.3")
    assert "duplicate key dropout.rate" in refused("train", "--config-dir", "conf")


@pytest.mark.parametrize("first", ["{rate:0.2},{rate:0.3}", "{rate:0.2}"])
def test_a_multirun_refuses_two_dicts_for_one_key(refused, first):
    second = "dropout={kind:input},{kind:dropout}"
    assert "dropout is given twice" in refused("train", "-m", f"dropout={first}", second)


@pytest.mark.parametrize("seeds", [[3], [3, 4]])
def test_a_key_follows_the_seed_in_a_multirun(run, no_launcher, seeds):
    swept = f"seed={','.join(map(str, seeds))}"
    run("train", "-m", *PENGUINS, "dataset.split_seed=${seed}", swept, "output_dir=out")
    configs = [yaml.safe_load(path.read_text()) for path in Path("out").glob("*/config.yaml")]
    assert sorted((c["seed"], c["dataset"]["split_seed"]) for c in configs) == [
        (seed, seed) for seed in seeds
    ]


@pytest.mark.parametrize("command", ["sweep", "diagnose"])
def test_a_study_refuses_a_key_that_follows_the_seed(refused, command):
    assert "dataset.split_seed follows the seed" in refused(command, "dataset.split_seed=${seed}")


def test_a_multirun_sweeps_one_dict_and_takes_the_last_of_two_plain_values(run):
    grid = ["dropout={rate:0.2},{rate:0.3}", "dropout.kind=input", "seed=0,1", "seed=2"]
    printed = run("train", "-m", *TINY, *grid, "dry_run=true")
    assert re.findall(r"-p(0.\d).*-seed(\d)", printed) == [("0.2", "2"), ("0.3", "2")]


def test_anchors_and_dotted_keys_are_no_repeats():
    text = "tables: {a: &a {x: 1}, b: {<<: *a, x: 2}}\nschedule: late\nschedule.cutoff_epoch: 4"
    write("conf/config.yaml", text)
    config = Composer([], Path("conf")).config()
    assert (config.tables["b"], config.schedule.name) == ({"x": 2}, "late")
    assert config.schedule.cutoff_epoch == 4


LATE = [
    ("config.yaml", "schedule: late", []),
    ("config.yaml", "schedule: {name: late}", []),
    ("experiment/mine.yaml", "defaults: [override /schedule: late]", ["experiment=mine"]),
    ("experiment/mine.yaml", "schedule: {name: late}", ["experiment=mine"]),
]


@pytest.mark.parametrize(("file", "text", "overrides"), LATE)
def test_a_study_runs_the_files_schedule_or_refuses(refused, file, text, overrides):
    write(f"conf/{file}", text)
    plan = plan_of(*TINY, "study=rate", "study.values=[0.2]", *overrides, config_dir=Path("conf"))
    assert [arm.run.config.schedule.name for arm in plan.arms] == ["none", "late"]
    assert "schedule=late" in refused("sweep", "--config-dir", "conf", "study=cutoff", *overrides)


@pytest.fixture(params=["override", "file"])
def given(request):
    """The arguments that give key=value settings, on the command line or in a YAML file."""

    def arguments(*settings):
        if request.param == "override":
            return list(settings)
        write("conf/config.yaml", "\n".join(setting.replace("=", ": ") for setting in settings))
        return ["--config-dir", "conf"]

    return arguments


@pytest.mark.parametrize(
    ("given", "study", "setting", "values"),
    [
        ("override", "rate", "dropout.rate=0.25", "values"),
        ("file", "shape", "dropout.rate=0.25", "tune_values"),
        ("override", "grid", "dropout.rate=0.25", "second_values"),
        ("file", "cutoff", "schedule.cutoff_epoch=1", "values"),
    ],
    indirect=["given"],
)
def test_a_study_says_which_settings_it_varies(run, given, study, setting, values):
    command = ["sweep", *PENGUINS, f"study={study}", "study.seeds=1", "study.tune_seeds=1"]
    command += [f"study.{values}=[0.5]"]
    printed = run(*command, *given(setting), "dry_run=true")
    note = f"Your config's {setting} is not used: the study varies it, over study.{values}."
    assert note in printed
    assert runs_in(printed) == runs_in(run(*command, "dry_run=true"))


def runs_in(dry_run):
    names = re.findall(r"/(?:runs|tuning)/(\S+)", dry_run)
    assert names
    return names


def test_diagnose_says_which_settings_it_chooses(run, given):
    settings = ["schedule=late", "schedule.cutoff_epoch=1"]
    printed = run("diagnose", *TINY, *given(*settings), "dry_run=true")
    for setting in settings:
        assert f"Your config's {setting} is not used: diagnose chooses it." in printed


def test_a_schedule_beside_a_list_of_others_gets_a_note(run, given):
    settings = given("schedule=late", "study.schedules=[increasing]")
    printed = run("sweep", *TINY, "study=rate", "study.seeds=1", *settings, "dry_run=true")
    assert "schedule=late is not used: study.schedules names" in printed


def test_a_batch_larger_than_the_training_set_is_lowered(run, given):
    printed = run("train", *PENGUINS, *given("batch_size=1000"), "dry_run=true")
    assert "batch_size is lowered to the 240 training examples" in printed


def test_a_study_leaves_out_the_values_that_do_not_fit(run, given):
    command = ["sweep", *PENGUINS, "study=batch_size", "study.seeds=1", "dry_run=true"]
    printed = run(*command, *given("study.values=[32,1000]"))
    assert "Left out: batch_size=1000 is more than the 240" in printed


def test_a_share_wins_over_an_experiments_epochs(run, given):
    write("conf/experiment/mine.yaml", "schedule.cutoff_epoch: 1")
    command = ["train", *TINY, "experiment=mine", "--config-dir", "conf", "dry_run=true"]
    assert "-cut1.5-" in run(*command, *given("schedule.cutoff_share=0.5"))


def test_each_experiment_of_a_study_keeps_its_length():
    plan = plan_of("study.key=experiment", "study.values=[overfit,penguins]")
    lengths = {(arm.run.epochs, arm.run.batch_size) for arm in plan.arms}
    assert lengths == {(50, 128), (125, 30)}


def test_a_share_on_the_command_line_wins_over_a_files_epochs():
    write("conf/config.yaml", "schedule.cutoff_epoch: 2")
    config = Composer(["schedule.cutoff_share=0.5"], Path("conf")).config()
    assert prepare.prepare(config).config.schedule.cutoff_epoch == 6


def test_each_experiment_of_a_multirun_sweeps_its_own_parameters(run, refused):
    for name, params in (("a", "seed: '1,2'"), ("b", "dropout.rate: '0.2,0.3,0.4'")):
        write(f"conf/experiment/{name}.yaml", f"hydra:\n  sweeper:\n    params:\n      {params}")
    command = ["train", "-m", "--config-dir", "conf", *TINY, "dry_run=true"]
    lines = run(*command, "experiment=a,b").splitlines()
    names = [line.split("early-")[1].rpartition("-")[0] for line in lines if line.startswith("new")]
    assert sorted(name.replace("-cut0.5", "") for name in names) == [
        *("p0.1-seed1", "p0.1-seed2"),
        *("p0.2-seed0", "p0.3-seed0", "p0.4-seed0"),
    ]
    assert "5 runs to train" in run(*command, "experiment=a,b", "hydra/launcher=submitit_local")
    write("conf/experiment/c.yaml", "output_dir: elsewhere")
    assert "differ in output_dir" in refused(*command, "experiment=a,c")


def test_hydras_own_key_for_the_folder_counts_in_a_file_too(run):
    write("conf/config.yaml", "hydra.run.dir: seed_${seed}")
    run("train", "--config-dir", "conf", *PENGUINS, "seed=4")
    assert summary("seed_4")["status"] == "finished"


@pytest.mark.parametrize("study", ["study=kind", "study.key=model study.values=[mlp,cnn]"])
@pytest.mark.parametrize(("model", "precision"), [("mlp", "fp32"), ("cnn", "bf16")])
def test_all_arms_of_a_study_have_one_precision(monkeypatch, study, model, precision):
    monkeypatch.setattr("early_late.training.precision.has_fast_bf16", lambda _: True)
    write("conf/config.yaml", f"model: {model}")
    plan = plan_of(*TINY, *study.split(), config_dir=Path("conf"))
    assert {arm.run.identity["precision"] for arm in plan.arms} == {precision}


@pytest.mark.parametrize(
    ("request_", "precision"),
    [("gpus_per_node=1", "tf32"), ("gres='gpu:v100:1'", "tf32"), ("cpus_per_task=4", "fp32")],
)
def test_on_a_login_node_precision_follows_what_the_jobs_ask_for(request_, precision):
    composer = Composer(
        ["model=cnn", "hydra/launcher=submitit_slurm", f"hydra.launcher.{request_}"]
    )
    on_gpu = choose_launcher(composer.raw).gpu_on_cluster
    assert prepare.prepare(composer.config(), on_gpu).identity["precision"] == precision
    assert prepared("model=cnn").identity["precision"] == "fp32"


TRACKER = """
import json, os
from hydra.experimental.callback import Callback

class Tracker(Callback):
    def note(self, *event):
        with open("events.jsonl", "a") as file:
            file.write(json.dumps(event) + "\\n")

    def on_run_start(self, config, **_):
        self.group = "single"

    def on_multirun_start(self, config, **_):
        self.group = "many"

    def on_job_start(self, config, **_):
        self.note("start", config.hydra.runtime.output_dir, self.group, config.seed)

    def on_job_end(self, config, job_return, **_):
        self.note("end", config.hydra.runtime.output_dir, job_return.return_value)
        raise ConnectionError("the tracker is down")

    def on_run_end(self, config, **_):
        self.note("over")

    on_multirun_end = on_run_end
"""


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "train -m schedule=none,early seed=0,1",
        "diagnose diagnose.seeds=2 diagnose.search_seeds=1 diagnose.lr_factors=[] "
        "diagnose.rate_factors=[1] diagnose.cutoff_shares=[0.5] task.metric=loss "
        "hydra.launcher.n_jobs=1",
    ],
)
def test_callbacks_fire_once_a_run_with_its_summary(run, monkeypatch, command):
    tracker = f"+hydra.callbacks.tracker._target_={write_module(TRACKER)}.Tracker"
    words = [*command.split(), *PENGUINS, tracker, "output_dir=out"]
    if command == "train":  # Hydra prints a warning, which pytest would catch in this process
        printed = subprocess.check_output([*COMMAND, *words], stderr=subprocess.STDOUT, text=True)
        assert "deprecated" not in printed
    else:
        monkeypatch.setattr(logging.root, "handlers", [])  # Hydra sets up logging anew
        monkeypatch.setattr(logging.root, "level", logging.root.level)
        printed = run(*words)
    *events, last = map(json.loads, Path("events.jsonl").read_text().splitlines())
    assert last == ["over"]
    folders = [path.parent for path in Path("out").absolute().rglob("summary.json")]
    assert len(events) == 2 * len(folders) > 0
    for folder in folders:
        seed = json.loads((folder / "identity.json").read_text())["identity"]["seed"]
        group = "single" if command == "train" else "many"
        assert [event for event in events if event[1] == str(folder)] == [
            ["start", str(folder), group, seed],
            ["end", str(folder), summary(folder)],
        ]
    assert "the tracker is down" in printed


def test_a_callback_that_cannot_be_built_is_refused(refused):
    assert "hydra.callbacks" in refused("train", *TINY, "+hydra.callbacks.a._target_=nowhere.A")


def test_with_callbacks_a_failed_run_still_fails(run, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr("early_late.cli.train.train_runs", fail)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    callback = "+hydra.callbacks.a._target_=hydra.experimental.callback.Callback"
    assert "The run failed: out of memory" in run("train", *PENGUINS, callback, code=1)


def test_submitit_local_keeps_the_users_choice_of_gpus(run, monkeypatch):
    torch.cuda.is_available()  # this process keeps the GPUs that it has
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    text = "import os\nfrom early_late.models.small import MLP\n"
    text += "open(f'{os.getpid()}.seen', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])\n"
    write("sees_gpus.py", text)
    options = [*TINY, "model._target_=sees_gpus.MLP", "device=cpu", "output_dir=out"]
    run("train", "-m", *options, "hydra/launcher=submitit_local")
    Path(f"{os.getpid()}.seen").unlink()
    assert [path.read_text() for path in Path().glob("*.seen")] == ["4,5"]


def test_a_pipe_that_closes_early_loses_nothing():
    command = [*COMMAND, "train", *PENGUINS, "output_dir=out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert len(pd.read_csv("out/epochs.csv")) == 3


def test_a_config_is_found_whatever_the_case_of_its_suffix():
    write("conf/mine.YAML", "epochs: 7")
    assert Composer([], Path("conf"), "mine.YAML").config().epochs == 7
