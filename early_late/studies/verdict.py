"""What a diagnosis concludes: the content of verdict.json, and what `diagnose()` returns."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from early_late.base.console import wrapped
from early_late.base.files import as_json
from early_late.store.folder import FORMAT_VERSION
from early_late.store.outputs import Outputs
from early_late.studies.diagnosis import Findings
from early_late.studies.sentences import Wording
from early_late.studies.statistics import Difference
from early_late.studies.trials import Setting, Split, Trials


@dataclass
class ArmScores:
    """One setting on one split, for the report's tables and figure."""

    name: str
    split: Split
    setting: Setting
    scores: dict[int, float | None]  # by seed; None where it diverged
    gain: Difference | None  # over the tuned baseline, on the test split


@dataclass(repr=False)
class Verdict:
    """A Difference above zero is a gain, whichever way the score points."""

    regime: str | None  # underfitting, overfitting or unclear; None if there is no verdict
    no_verdict: str | None  # why not, and what to change
    measurable_gain: bool  # of dropout, over the tuned baseline
    # The recommended setting:
    schedule: str
    rate: float
    cutoff_share: float
    lr_factor: float

    gain: Difference | None  # of the dropout setting that the text names, on the test split
    detectable_gain: float | None  # one that would pass the same test four times in five
    lr_gain: Difference | None  # of the tuned learning rate over the user's
    lr_does_as_well: bool  # tuning gains, and dropout adds nothing to it
    standard_on_validation: Difference | None
    standard_gain: Difference | None
    over_standard: Difference | None  # of late dropout
    covers_examples: bool  # whether the intervals allow for the held-out set's sampling error
    runs: int
    text: list[str]
    baseline: str  # the name of the tuned baseline among the arms
    arms: list[ArmScores]
    html = ""  # for a notebook: the text, the table and the figure

    def _repr_html_(self) -> str | None:
        return self.html or None

    @property
    def setting(self) -> Setting:
        return Setting(self.schedule, self.rate, self.cutoff_share, self.lr_factor)

    def __repr__(self) -> str:
        paragraphs = []
        for line in self.text:
            words, command = split_command(line)
            paragraphs.append(f"{words}\n  {command}" if command else wrapped(words))
        return "\n\n".join(paragraphs)

    def write(self, folder: Path, wording: Wording, **more: Any) -> None:
        content = {"format_version": FORMAT_VERSION, "metric": wording.metric.name, **more}
        content |= asdict(self) | {"metric_details": asdict(wording.metric), "lr": wording.lr}
        Outputs(folder, "diagnose").write({"verdict.json": as_json(content).encode()})


def split_command(line: str) -> tuple[str, str]:
    """A line of a verdict's text as its words, and the command that follows them, if any."""
    return ("Use:", line.removeprefix("Use: ")) if line.startswith("Use: ") else (line, "")


def recommended(findings: Findings) -> Setting:
    """The best on the test split, among the baseline and the settings with a clear gain."""
    measured = {setting: gain for setting, gain in findings.gains.items() if gain}
    clear = {setting for setting, gain in measured.items() if gain.is_gain and gain.margin > 0}
    gains = {findings.baseline: 0.0}
    for setting, gain in measured.items():
        # Dropout must also beat the other learning rate, since it may only make up for tuning.
        if setting in clear or (clear and setting.schedule == "none"):
            gains[setting] = gain.mean
    if findings.baseline_diverged and len(gains) > 1:
        del gains[findings.baseline]
    # In a tie, the simpler one: no cutoff, no dropout, the user's own learning rate.
    simplest_first = sorted(gains, key=lambda s: (s.cutoff_share, s.rate, s.lr_factor != 1))
    return max(simplest_first, key=lambda setting: gains[setting])


def tested(findings: Findings) -> Setting | None:
    """The dropout setting that the verdict speaks of."""
    best = recommended(findings)
    return best if best.schedule != "none" else next(iter(findings.gains), None)


def conclude(findings: Findings, trials: Trials, wording: Wording) -> Verdict:
    arms = _arms(findings, trials, wording)
    if findings.no_verdict:
        findings = Findings(no_verdict=findings.no_verdict)
    best, dropout = recommended(findings), tested(findings)
    gain = findings.gains[dropout] if dropout else None
    own_lr = findings.gains.get(Setting())
    lr_gain = -own_lr if own_lr else None
    measurable_gain = best.schedule != "none"
    covers_examples = any(s is not None and len(s) > 1 for s in trials.scores.values())
    standard = [gain for setting, gain in findings.gains.items() if setting.schedule == "standard"]
    if dropout:
        text = wording.paragraphs(findings, dropout, best, len(trials), covers_examples)
    else:
        text = str(findings.no_verdict).splitlines()
    return Verdict(
        regime=findings.regime,
        no_verdict=findings.no_verdict,
        measurable_gain=measurable_gain,
        **asdict(best),
        gain=gain,
        detectable_gain=gain.detectable if gain else None,
        lr_gain=lr_gain,
        lr_does_as_well=lr_gain is not None and lr_gain.is_gain and not measurable_gain,
        standard_on_validation=findings.standard_on_validation,
        standard_gain=standard[0] if standard else None,
        over_standard=findings.over_standard,
        covers_examples=covers_examples,
        runs=len(trials),
        text=text,
        baseline=wording.arm(findings.baseline),
        arms=arms,
    )


def _arms(findings: Findings, trials: Trials, wording: Wording) -> list[ArmScores]:
    arms = []
    for setting, split in dict.fromkeys((r.setting, r.split) for r in trials.scores):
        by_seed = trials.by_seed(setting, split)
        scores = {seed: None if s is None else float(s.mean()) for seed, s in by_seed.items()}
        judged = split == "test" and not findings.no_verdict
        gain = findings.gains.get(setting) if judged else None
        arms.append(ArmScores(wording.arm(setting), split, setting, scores, gain))
    return arms
