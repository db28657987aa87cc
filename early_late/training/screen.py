"""A run's metrics as lines and tables."""

from early_late.base.console import show_table
from early_late.store.folder import Row
from early_late.tasks.metric import LOSS
from early_late.training.spec import RunSpec


def epoch_line(row: Row, run: RunSpec) -> str:
    digits = 0 if float(run.config.eval_every or 1).is_integer() else 2
    line = f"epoch {row['epoch']:>{len(str(run.epochs))}.{digits}f}/{run.epochs}"
    line += f"  rate {row['dropout_rate']:.3f}"
    for split, title in (("train", "train"), ("test", run.config.dataset.evaluate_on)):
        if run.metric != LOSS:
            title += f" {run.metric.spell(row[f'{split}_{run.metric.name}'])}"
        line += f"  {title} loss {row[f'{split}_loss']:.4f}"
    return line


def show_metrics(values: Row, run: RunSpec) -> None:
    held_out, metrics = run.config.dataset.evaluate_on, run.metrics[::-1]

    def row(title: str, numbers: dict, prefix: str) -> list[str]:
        columns = {metric: f"{prefix}_{metric.name}" for metric in metrics}
        return [title, *(m.spell(numbers[c]) if c in numbers else "" for m, c in columns.items())]

    rows = [row("train", values, "train"), row(held_out, values, "test")]
    best = run.metric.column(at_best_epoch=True)  # another metric may be best in another epoch
    if best in values:
        rows.append(row(f"{held_out}, best epoch", {best: values[best]}, "best_test"))
    if run.trivial:
        rows.append(row(f"{held_out}, {run.trivial['name']}", run.trivial, "test"))
    show_table(["Dropout off", *(metric.title for metric in metrics)], rows)
