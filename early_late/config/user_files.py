"""A user's own YAML files, checked, and copied into the form that Hydra expects.

Given the originals, Hydra would ignore a config.yaml, miss a header behind a byte-order mark, and
take `schedule: late` for a value.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from early_late.base.errors import UserError
from early_late.config import CONF, GROUPS, WITH_CUSTOM
from early_late.config.schema import flatten, overruling

PRIMARY = "user_primary"


def stage(
    folder: Path,
    name: str | None,
    staging: Path,
    overridden: set[str],
    upgrade: Callable[[dict], dict],
) -> str:
    """Copy the configs in `folder` to `staging`. Returns the name of the primary config."""
    if not folder.is_dir():
        raise UserError(f"The config folder {folder} does not exist.")
    for group in GROUPS:
        for path in _yaml_files(folder / group):
            text = _read(path)
            if group == "experiment":
                content = _nested(yaml.safe_load(text) or {})
                _yield_to_command_line(content, overridden)
                # Without this header an experiment's keys would land under `experiment`.
                text = f"# @package _global_\n{yaml.safe_dump(content, sort_keys=False)}"
            (staging / group).mkdir(exist_ok=True)
            (staging / group / f"{path.stem}.yaml").write_text(text, encoding="utf-8")
    wanted = (name or "config").removesuffix(".yaml").removesuffix(".yml")
    found = [
        path for path in _yaml_files((folder / wanted).parent) if path.stem == Path(wanted).name
    ]
    if not found:
        if wanted != "config":
            raise UserError(f"{folder} holds no {wanted}.yaml. Check --config-name.")
        shutil.copy(CONF / "config.yaml", staging)
        return "config"
    # Under another name, so that a user's config.yaml can build on ours.
    primary = _with_defaults(upgrade(yaml.safe_load(_read(found[0])) or {}))
    _yield_to_command_line(primary, overridden)
    (staging / f"{PRIMARY}.yaml").write_text(yaml.safe_dump(primary), encoding="utf-8")
    return PRIMARY


def _yield_to_command_line(content: dict[str, Any], overridden: set[str]) -> None:
    """Hydra would let a block that names a schedule or model win over `schedule=` or `model=`."""
    for group in overridden.intersection(GROUPS):
        block = content.get(group)
        if isinstance(block, dict) and block.keys() & {"name", "_target_"}:
            kept = block.keys() - {"name", "_target_"} if group == "schedule" else set()
            content[group] = {key: block[key] for key in kept}


def _yaml_files(folder: Path) -> list[Path]:
    paths: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.suffix.lower() in (".yaml", ".yml"):
            if path.stem in paths:
                raise UserError(f"{paths[path.stem]} and {path.name} share a name. Remove one.")
            paths[path.stem] = path
    return list(paths.values())


def _read(path: Path) -> str:
    try:
        # A byte-order mark would hide a `# @package` header from Hydra.
        text = path.read_text(encoding="utf-8-sig")
        content = yaml.safe_load(text)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "unreadable characters"
        raise UserError(f"{path}{place} is not valid YAML: {problem}.") from error
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold `key: value` lines.")
    if content:
        _refuse_repeated_keys(yaml.compose(text), path, {})
    return text


def _refuse_repeated_keys(
    node: yaml.Node, path: Path, lines: dict[str, int], prefix: str = ""
) -> None:
    """YAML would keep only the last value. `lines` has the line of each full key so far."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            # The entries of a defaults list choose groups, so together they count as one mapping.
            _refuse_repeated_keys(item, path, lines if prefix == "defaults." else {}, prefix)
    if not isinstance(node, yaml.MappingNode):
        return
    for key, value in node.value:
        name, line = f"{prefix}{key.value}", key.start_mark.line + 1
        if name in lines:
            message = f"{path} sets {name} twice, in lines {lines[name]} and {line}. Merge the two."
            if name in GROUPS:
                message += f"\nBeside `{name}: OPTION`, write its keys as `{name}.KEY: VALUE`."
            raise UserError(message)
        lines[name] = line
        if value.start_mark.index > key.start_mark.index:  # an alias was checked at its anchor
            _refuse_repeated_keys(value, path, lines, f"{name}.")


def _with_defaults(content: dict[str, Any]) -> dict[str, Any]:
    """Let a plain file build on our config, and choose groups as in `schedule: late`."""
    if "defaults" in content:
        entries = content["defaults"] or []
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
    for key in [key for key in content if "." in str(key)]:
        section, _, inner = key.partition(".")
        if isinstance(content.setdefault(section, {}), dict):
            content[section][inner] = content.pop(key)
            _nested(content[section])
    return content
