"""TensorBoard events. They are a view of the CSV rows, and are written anew at each resume."""

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from early_late.store.folder import Row
from early_late.store.identity import CODE, START, Identity
from early_late.store.migrations.records import is_earlier_event_file
from early_late.training.history import History

SUFFIX = ".early-late"
GRADIENT_TAGS = {
    "gde": "gradients/gde",
    "gde_masks_off": "gradients/gde_masks_off",
    "gdv": "gradients/gdv",
    "gradient_norm": "gradients/norm",
    "distance": "gradients/distance",
    "gde_standard_error": "gradients/gde_standard_error",
    "gradient_noise": "gradients/noise",
    "whole_set_norm": "gradients/whole_set_norm",
    "whole_set_cosine": "gradients/whole_set_cosine",
    "reference_size": "gradients/reference_size",
}
RATE_POINTS = 60  # over the run, and as many again before the cutoff


class TensorBoardLog:
    def __init__(self, history: History) -> None:
        self.history, self.run = history, history.run
        run = history.run
        for path in run.folder.path.iterdir():
            if path.name.endswith(SUFFIX) or is_earlier_event_file(path.name):
                path.unlink()
        self.writer = SummaryWriter(
            run.folder.path, max_queue=1000, flush_secs=2, filename_suffix=SUFFIX
        )
        # Only the start of the session: add_hparams would add a second run, or erase a curve.
        self.writer._get_file_writer().add_summary(hparams(_sortable(run.identity), {})[1])
        charts = {
            run.metric.heading(): ["Multiline", [f"{run.metric.name}/.*"]],
            "Gradient direction error": ["Multiline", ["gradients/gde$"]],
            "Dropout rate": ["Multiline", ["schedule/dropout_rate"]],
        }
        self.writer.add_custom_scalars({"Early and late dropout": charts})

        self.epoch_tags = {
            f"{split}_{metric.name}": f"{metric.name}/{shown}"
            for metric in run.metrics
            for split, shown in (("train", "train"), ("test", run.config.dataset.evaluate_on))
        }
        self.epochs_written = self.gradients_written = 0
        last, cutoff = run.total_steps - 1, run.cutoff_step
        marks = [
            *np.linspace(0, last, RATE_POINTS),
            *np.linspace(0, cutoff, RATE_POINTS),
            cutoff - 1,
        ]
        self.rate_steps = sorted({round(step) for step in marks if 0 <= step <= last})

    def is_up_to_date(self) -> bool:
        rows = len(self.history.epochs) + len(self.history.gradients)
        return rows == self.epochs_written + self.gradients_written

    def update(self, step: int) -> None:
        while self.rate_steps and self.rate_steps[0] <= step:
            at = self.rate_steps.pop(0)
            self.writer.add_scalar("schedule/dropout_rate", self.run.rate_at(at), at)
            self.writer.add_scalar("schedule/learning_rate", self.run.lr_at(at), at)
        for row in self.history.epochs[self.epochs_written :]:
            self._add(row, self.epoch_tags, self.run.steps(row["epoch"]))
        for row in self.history.gradients[self.gradients_written :]:
            self._add(row, GRADIENT_TAGS, int(row["step"]))
        self.epochs_written = len(self.history.epochs)
        self.gradients_written = len(self.history.gradients)

    def close(self) -> None:
        self.writer.close()

    def _add(self, row: Row, tags: dict[str, str], step: int) -> None:
        for column, tag in tags.items():
            if column != "whole_set_cosine" or self.run.config.gde.cosine:
                self.writer.add_scalar(tag, row[column], step)


def _sortable(identity: Identity) -> dict[str, float | str]:
    """HParams cannot sort a key that is a number in one run and text, or "None", in another."""
    values: dict[str, float | str] = {}
    for key, value in identity.items():
        is_number = isinstance(value, int | float) and key != "gde.reference_size"  # or "all"
        if value is not None and key not in (*CODE, START):
            values[key] = value if is_number else str(value)
    return values
