"""A run's metrics as lines and tables."""

from early_late.base.console import show_table
from early_late.store.folder import Row
from early_late.tasks.metric import LOSS
from early_late.training.spec import RunSpec


def epoch_line(row: Row, run: RunSpec) -> str:
    def metrics(split: str) -> str:
        loss = f"loss {row[f'{split}_loss']:.4f}"
        if run.metric == LOSS:
            return loss
        return f"{run.metric.spell(row[f'{split}_{run.metric.name}'])} {loss}"

    digits = 0 if float(run.config.eval_every or 1).is_integer() else 2
    epoch = f"{row['epoch']:>{len(str(run.epochs))}.{digits}f}/{run.epochs}"
    return (
        f"epoch {epoch}  rate {row['dropout_rate']:.3f}  train {metrics('train')}  "
        f"{run.config.dataset.evaluate_on} {metrics('test')}"
    )


def show_metrics(values: Row, run: RunSpec) -> None:
    held_out, metrics = run.config.dataset.evaluate_on, run.metrics[::-1]

    def row(title: str, numbers: dict, prefix: str, shown: list) -> list[str]:
        return [
            title,
            *(m.spell(numbers[f"{prefix}_{m.name}"]) if m in shown else "" for m in metrics),
        ]

    rows = [row("train", values, "train", metrics), row(held_out, values, "test", metrics)]
    if run.metric.column(at_best_epoch=True) in values:
        # Only that metric, since another may be best in another epoch.
        rows.append(row(f"{held_out}, best epoch", values, "best_test", [run.metric]))
    if run.trivial:
        known = [metric for metric in metrics if metric.column() in run.trivial]
        rows.append(row(f"{held_out}, {run.trivial['name']}", run.trivial, "test", known))
    show_table(["Dropout off", *(metric.title for metric in metrics)], rows)
