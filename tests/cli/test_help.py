"""Each command's help page, the reference of keys, and the refusal of other sweepers."""

import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from helpers import ROOT

from early_late.cli.help import PAGES
from early_late.config.compose import Composer
from early_late.config.schema import CommandConfig, DiagnoseConfig, flatten


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "early_late", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "vit_micro" in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.parametrize("command", PAGES)
def test_each_command_has_a_page_of_its_own(run, command):
    overview, page = run("--help"), run(command, "seed=1", "--help")
    assert f"\n  {command} " in overview
    assert max(map(len, (overview + page).splitlines())) <= 80
    assert set(re.findall(r"^  early-late (\w+)", page, re.M)) == {command}
    assert ("study.seeds" in page) == (command == "sweep")
    assert ("diagnose.seeds" in page) == (command == "diagnose")


@pytest.mark.parametrize("command", ["train", "sweep", "diagnose"])
def test_the_keys_exist_with_those_defaults_and_the_examples_compose(run, command):
    page, defaults = run(command, "--help"), flatten(Composer([]).config().as_tree())
    keys = page[page.index("Keys, with") : page.index("Options")]
    for key, value in re.findall(r"^  ([\w.]+)=?(\S*)", keys, re.M):
        assert key in defaults
        shown = yaml.safe_load(value)
        if isinstance(shown, float | list):  # the page rounds fractions
            shown = pytest.approx(shown, rel=0.01)
        assert defaults[key] == shown, key
    for example in re.findall(rf"^  early-late {command} ([^-].*)", page, re.M):
        assert Composer(shlex.split(example.partition(" -- ")[0])).config().model


def test_no_key_of_diagnose_is_left_out(run):
    page = run("diagnose", "--help")
    assert all(f"diagnose.{entry.name}=" in page for entry in fields(DiagnoseConfig))


def test_the_reference_of_keys_is_complete_and_up_to_date():
    text = (ROOT / "docs/keys.md").read_text(encoding="utf-8")
    script = runpy.run_path(str(ROOT / "scripts/write_keys.py"))
    assert text == script["page"](), "Run python scripts/write_keys.py."
    assert [key for key in flatten(CommandConfig().as_tree()) if f"| `{key}` |" not in text] == []


def test_another_sweeper_is_named_as_the_cause(refused):
    assert "sweeper absent is not supported" in refused("train", "-m", "hydra/sweeper=absent")
    assert "basic sweeper" in refused("train", "-m", "dropout.rate=interval(0,1)")
    Path("conf/hydra/sweeper").mkdir(parents=True)
    Path("conf/hydra/sweeper/ax.yaml").write_text("_target_: plugin.AxSweeper")
    for command in (["train", "-m"], ["sweep"], ["diagnose"]):
        message = refused(*command, "--config-dir", "conf", "hydra/sweeper=ax")
        assert "sweeper AxSweeper is not supported" in message
