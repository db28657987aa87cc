"""A user's own YAML files, checked, and copied into the form that Hydra expects.

Given the originals, Hydra would ignore a config.yaml, miss a header behind a byte-order mark, and
take `schedule: late` for a value.
"""

import re
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from early_late.base.errors import UserError, as_user_error
from early_late.config import GROUPS, WITH_CUSTOM
from early_late.config.schema import flatten, overruling


def read_primary(folder: Path, name: str | None) -> dict[str, Any]:
    """The whole config that `--config-name` names. A folder need not have a config.yaml."""
    if not folder.is_dir():
        raise UserError(f"The config folder {folder} does not exist.")
    wanted = folder / re.sub(r"(?i)\.ya?ml$", "", name or "config")
    path = _yaml_files(wanted.parent).get(wanted.name)
    if path is None and wanted != folder / "config":
        raise UserError(f"There is no {wanted}.yaml. Check --config-name.")
    return _read(path) if path else {}


def stage(folder: Path, primary: dict[str, Any], staging: Path, overridden: set[str]) -> None:
    """Write the groups' files, and primary.yaml: under that name it can build on our config."""
    primary = _yield_to_command_line(_with_defaults(primary), overridden)
    (staging / "primary.yaml").write_text(yaml.safe_dump(primary), encoding="utf-8")
    for group in GROUPS:
        (staging / group).mkdir()
        for name, path in _yaml_files(folder / group).items():
            content, text = _read(path), path.read_text(encoding="utf-8-sig")
            if group == "experiment":
                content = _yield_to_command_line(_nested(content), overridden)
                # Without this header an experiment's keys would land under `experiment`.
                text = f"# @package _global_\n{yaml.safe_dump(content, sort_keys=False)}"
            (staging / group / f"{name}.yaml").write_text(text, encoding="utf-8")


def _yield_to_command_line(content: dict[str, Any], overridden: set[str]) -> dict[str, Any]:
    """Hydra would let a block that names a schedule or model win over `schedule=` or `model=`."""
    for group in overridden.intersection(GROUPS):
        block = content.get(group)
        if isinstance(block, dict) and block.keys() & {"name", "_target_"}:
            kept = block.keys() - {"name", "_target_"} if group == "schedule" else set()
            content[group] = {key: block[key] for key in kept}
    return content


def _yaml_files(folder: Path) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.suffix.lower() in (".yaml", ".yml"):
            if path.stem in paths:
                raise UserError(f"{paths[path.stem]} and {path.name} share a name. Remove one.")
            paths[path.stem] = path
    return paths


def _read(path: Path) -> dict[str, Any]:
    with as_user_error(f"Cannot read {path}", "\nIt must be UTF-8 text, with `key: value` lines."):
        try:
            content = OmegaConf.load(path)  # unlike PyYAML, it refuses a key that stands twice
        except yaml.MarkedYAMLError as error:
            message = f"{path}, line {cast(Any, error.problem_mark).line + 1}: {error.problem}."
            if "duplicate key" in message:
                message += " Merge them, or write a key in full, as in `model.width: 8`."
            raise UserError(message) from error
        if not OmegaConf.is_dict(content):
            raise TypeError("it holds a list.")
    return cast(dict[str, Any], OmegaConf.to_container(content))


def _with_defaults(content: dict[str, Any]) -> dict[str, Any]:
    """Let a plain file build on our config, and choose groups as in `schedule: late`."""
    if "defaults" in content:
        entries = content["defaults"] or []
        if not isinstance(entries, list):
            raise UserError("`defaults` takes a list, as in `- override /schedule: late`.")
        if all(entry == "_self_" or "override " in str(entry) for entry in entries):
            content["defaults"] = ["config", *([] if "_self_" in entries else ["_self_"]), *entries]
        return _nested(content)
    chosen = {group: content.pop(group) for group in GROUPS if isinstance(content.get(group), str)}
    content = _nested(content)
    for group in WITH_CUSTOM:
        if isinstance(content.get(group), dict) and content[group].get("_target_"):
            chosen.setdefault(group, "custom")
    overrides = [{f"override {group}": option} for group, option in chosen.items()]
    return {"defaults": ["config", "_self_", *overrides], **content}


def _nested(content: dict[str, Any]) -> dict[str, Any]:
    """Read the keys as the command line would: `dataset.root: photos`, or a share of the run."""
    content |= dict.fromkeys(overruling(flatten(content)))
    for key in [key for key in content if isinstance(key, str) and "." in key]:
        section, _, inner = key.partition(".")
        if isinstance(content.setdefault(section, {}), dict):
            if inner in content[section]:
                raise UserError(f"Your YAML file has the duplicate key {key}. Remove one.")
            content[section][inner] = content.pop(key)
            _nested(content[section])
    return content
