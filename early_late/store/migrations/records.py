"""What earlier releases stored, in today's terms. Their files are never rewritten for this.

Format 1 is version 0.1.0's, which knew classification only. Format 2 is version 0.2.0's, which
recorded neither a run's start nor its split.
"""

import math
import re
from typing import Any

from early_late.store.identity import OUR_SOURCE, Identity

FIRST_RELEASE = "0.1.0"
EARLIER_SCORES = "trials"  # the folder in which format 2 kept the scores of an own loop
FORMAT_1_METRICS = [
    {"name": "loss", "label": "loss", "higher_is_better": False},
    {
        "name": "accuracy",
        "label": "accuracy",
        "higher_is_better": True,
        "unit": "%",
        "digits": ".2f",
    },
]
FORMAT_1_PROBE = {"gde.points": 10, "gde.batches": 16, "gde.reference_size": "all"}  # its defaults
LATER_KEYS = {  # with the values that runs had before there were such keys
    "augment.paper_randaugment": False,
    "warmup_from_zero": False,
    "max_piece_size": None,
    "ema_decay": None,
}
NEW_GRADIENT_COLUMNS = (  # of gradients.csv, which format 1 lacks
    *("gde_standard_error", "reference_size"),
    *("whole_set_norm", "gradient_noise", "whole_set_cosine"),
)


def upgrade_config(content: dict[str, Any]) -> dict[str, Any]:
    """Of config.yaml, which names no format."""
    if isinstance(content.get("dataset"), dict):
        content["dataset"].pop("read_as_first_release", None)
    return content


def upgrade_identity(stored: Identity, summary: dict[str, Any], today: Identity) -> Identity:
    """What format 1 did not record is taken from `today`, a command that may carry the run on."""
    if "epochs" not in stored:  # the user's own loop, which only format 3 knows
        return stored
    stored = stored | {key: value for key, value in LATER_KEYS.items() if key not in stored}
    if OUR_SOURCE in stored:
        return stored
    added = {OUR_SOURCE: FIRST_RELEASE, "task.name": "classification", "task.metric": "accuracy"}
    identity = (
        stored | added | {"optimizer.decay": "cosine", "eval_every": float(stored["eval_every"])}
    )
    if identity["optimizer.name"] == "adamw":
        identity["optimizer.eps"] = 1e-8
    if identity["gde.enabled"]:
        identity["gde.reference_size"] = identity["gde.reference_size"] or "all"
        identity["gde.cosine"] = False
    del identity["arithmetic_version"]
    # On a GPU, what `auto` stood for was not recorded.
    if identity["precision"] == "auto" and summary.get("device") in ("cpu", "mps"):
        identity["precision"] = "fp32"
    open_keys = ["precision"] if identity["precision"] == "auto" else []
    open_keys += [] if "dropout.include" in identity else ["dropout.include"]
    open_keys += [key for key, default in FORMAT_1_PROBE.items() if identity.get(key) == default]
    return identity | {key: today[key] for key in open_keys if key in today}


def fill_in_precision(identities: list[Identity]) -> None:
    """A run of format 1 whose precision is unknown takes that of the others in its report."""
    identities = [identity for identity in identities if "precision" in identity]
    known = {identity["precision"] for identity in identities} - {"auto"}
    if len(known) == 1:
        for identity in identities:
            identity["precision"] = min(known)


def upgrade_description(content: dict[str, Any]) -> dict[str, Any]:
    """Of identity.json. The identity stays as it is, since other files hold its hash."""
    return {"metrics": FORMAT_1_METRICS} | content


def upgrade_manifest(content: dict[str, Any], run_names: list[str]) -> dict[str, Any]:
    """Of sweep.json, in a folder whose runs/ holds runs that we gave these names."""
    if content["format_version"] == 1:
        content["earlier_runs"] = sorted(set(run_names) - set(content.get("runs", [])))
        for pick in content.get("picks", []):
            pick["validation"] = pick.pop("validation_accuracy")
    return content


def is_earlier_event_file(name: str) -> bool:
    """Format 1 did not mark TensorBoard's files as ours, but left the host out of their names."""
    return bool(re.fullmatch(r"events\.out\.tfevents\.\d+", name))


def upgrade_gradient_row(row: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(NEW_GRADIENT_COLUMNS, math.nan) | row


def upgrade_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    if content["format_version"] == 1:
        correct = content.pop("correct")
        content["scores"] = None if correct is None else 100 * correct.float()
        content |= {"buffers": {}, "optimizer_groups": None, "preprocessing": None}
        content["gradients"] = list(map(upgrade_gradient_row, content["gradients"]))
        for slots in content["optimizer"].values():
            if "momentum" in slots:
                slots["momentum_buffer"] = slots.pop("momentum")
    return {"other_scores": {}, "layers": []} | content
