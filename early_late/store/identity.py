"""What decides a run's result, as a flat dictionary; comparing two, and naming their folders."""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from early_late.base.console import short
from early_late.base.errors import UserError, listed
from early_late.config.schema import PARTS, Config, flatten
from early_late.config.settings import walk

Identity = dict[str, Any]

OUR_SOURCE = "early_late_source"  # the key for our own code
# Each of these holds a hash for every file, by its name. A stored run may have one for all.
CODE = {OUR_SOURCE: "early-late's own code", "model_source": "the model's code"}
CODE |= {f"{name}.source": f"the {name}'s code" for name in PARTS}
START = "start"  # some outputs of the model before training: see models/trial.py
START_TOLERANCE = 1e-3  # for another machine's rounding
DATA_LAYOUT = "data_layout"
MAX_NAMED = 4  # differences in a message
# The keys in which the arms of a comparison differ.
TREATMENT = ("schedule.", "dropout.")


def identity_of(config: Config, unused_keys: Iterable[str]) -> Identity:
    """The settings that decide the result. A run adds the hashes of its data and code to them."""
    left_out = {
        key for key, entry, _ in walk(config) if not entry.metadata.get("in_identity", True)
    }
    left_out |= {"model.label", *unused_keys}
    left_out |= {f"{name}._target_" for name in PARTS if getattr(config, name)._target_ is None}
    if not config.gde.enabled:
        left_out |= {"gde.points", "gde.batches", "gde.reference_size", "gde.cosine"}
    if not (config.gde.enabled and config.gde.every):
        left_out.add("gde.every")
    if not (config.gde.enabled and config.gde.by_layer):
        left_out.add("gde.by_layer")
    return {key: value for key, value in flatten(config.as_tree()).items() if key not in left_out}


def without(identity: Identity, *prefixes: str) -> Identity:
    return {key: value for key, value in identity.items() if not key.startswith(prefixes)}


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]


def arm_key(identity: Identity) -> str:
    """The same for runs that differ only in the seed and the probe."""
    return digest(without(identity, "seed", "gde."))


def varying_keys(identities: Iterable[Identity]) -> list[str]:
    """The keys with two values or more. A key that a run does not use has no value."""
    values: dict[str, set[str]] = {}
    for identity in identities:
        for key, value in identity.items():
            values.setdefault(key, set()).add(repr(value))
    return [key for key, seen in values.items() if len(seen) > 1]


def settings_key(identity: Identity) -> str:
    """The same for runs that differ only in code, in their start or in their data's layout."""
    left_out = (*CODE, START, DATA_LAYOUT)
    return digest({k: v for k, v in identity.items() if k not in left_out and v is not None})


def is_same_start(first: list[float], second: list[float]) -> bool:
    allowed = START_TOLERANCE * math.hypot(*first)
    return len(first) == len(second) and math.dist(first, second) <= allowed


def changed_keys(old: Identity, new: Identity) -> list[str]:
    """A start or a layout that one of them has not recorded counts as the same."""
    changed = []
    for key in old | new:
        if key in (START, DATA_LAYOUT) and not (key in old and key in new):
            continue
        if key == START and is_same_start(old[key], new[key]):
            continue
        if old.get(key) != new.get(key):
            changed.append(key)
    return changed


def matches(old: Identity, new: Identity, ignore_code_changes: bool) -> bool:
    return all(ignore_code_changes and key in CODE for key in changed_keys(old, new))


def changed_code(old: Identity, new: Identity) -> list[str]:
    """The names of the files or, where a run has one hash for all, of the parts."""
    names = []
    for key in (key for key in changed_keys(old, new) if key in CODE):
        before, after = old.get(key) or {}, new.get(key) or {}
        if isinstance(before, dict) and isinstance(after, dict):
            names += [name for name in before | after if before.get(name) != after.get(name)]
        else:
            names.append(CODE[key])
    return list(dict.fromkeys(names))


def differences(old: Identity, new: Identity) -> str:
    hashed = {
        "data": "the data",
        DATA_LAYOUT: "the data's classes or shapes",
        "model.checkpoint": "the starting weights",
        START: "what the model gives before training",
    }
    changed = [key for key in changed_keys(old, new) if key not in CODE]
    if {"data", DATA_LAYOUT} & set(changed) or any(key.startswith("model") for key in changed):
        changed = [key for key in changed if key != START]  # it only follows from those
    changed.sort(key=lambda key: key not in old or key not in new)
    parts = [
        hashed.get(key, f"{key} ({old.get(key, 'unused')} there, {new.get(key, 'unused')} here)")
        for key in changed
    ]
    return listed([*parts, *changed_code(old, new)], MAX_NAMED)


def refuse_unless_same(path: Path, old: Identity, new: Identity, ignore_code_changes: bool) -> None:
    if matches(old, new, ignore_code_changes):
        return
    if matches(old, new, ignore_code_changes=True):
        raise UserError(
            f"{path} differs from this command only in code: {differences(old, new)}.\nIf that "
            "changes no result, add ignore_code_changes=true. Or choose another output_dir."
        )
    raise UserError(
        f"{path} differs from this command in {differences(old, new)}.\n"
        "Choose another output_dir, or leave it out to get a new folder."
    )


class EarlierFolders:
    """Finds a folder under another hash, as when it began on another machine or with other code."""

    def __init__(self, identities: dict[Path, Identity]) -> None:
        """Of two that match, the first is taken."""
        self.by_settings: dict[str, dict[Path, Identity]] = defaultdict(dict)
        for path, identity in identities.items():
            self.by_settings[settings_key(identity)][path] = identity

    def find(self, identity: Identity, ignore_code_changes: bool) -> tuple[Path | None, list[str]]:
        """The folder that matches. Without one, a note on any that has the same settings."""
        alike = self.by_settings[settings_key(identity)]
        for path, there in alike.items():
            if matches(there, identity, ignore_code_changes):
                return path, []
        for path, there in alike.items():
            note = f"Starting anew, since {short(path)} differs in {differences(there, identity)}."
            if matches(there, identity, ignore_code_changes=True):
                note += " To carry that on instead, add ignore_code_changes=true."
            return None, [note]
        return None, []


def folder_name(*words: Any) -> str:
    """Safe on any file system, whatever the user's text holds."""
    return "-".join(re.sub(r"[^\w.=]+", "_", spelled(word))[:32].strip("._") for word in words)


def spelled(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
