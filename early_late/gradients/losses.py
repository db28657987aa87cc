"""A batch's loss and what it was divided by, so that batches add up to the whole set's loss."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

LossFn = Callable[[Any, Any], Tensor | tuple[Tensor, Any]]  # gives the loss, or its (sum, count)
TOLERANCE = 0.02  # as a share of the gradient's norm; above the rounding of bfloat16
OTHER_CALLS = "To call the model another way, pass None and batch_loss=lambda model, batch: ..."


def loss_of_batch(
    model: nn.Module, loss_fn: LossFn | None, batch_loss: LossFn | None, batch: Any
) -> Any:
    """Run the model on the batch, and give the loss or its (sum, count)."""
    device = next(parameter for parameter in model.parameters() if parameter.requires_grad).device
    # Autograd refuses inference tensors, and takes their copies.
    batch = _map(lambda tensor: tensor.to(device, copy=tensor.is_inference()), batch)
    if batch_loss is not None:
        return batch_loss(model, batch)
    try:
        return _loss_of_pair_or_dict(model, loss_fn, batch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model or loss that expects other arguments may fail in any way
        raise ValueError(f"{error}\n{OTHER_CALLS}") from error


def _loss_of_pair_or_dict(model: nn.Module, loss_fn: LossFn | None, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        if loss_fn is not None and "labels" not in batch:
            raise ValueError("The batch has no 'labels' for loss_fn. Add them, or pass None.")
        outputs = model(**batch)
        return _own_loss(outputs) if loss_fn is None else loss_fn(outputs, batch["labels"])
    if loss_fn is None:
        raise ValueError("(inputs, targets) batches need a loss. Give a loss_fn, or dict batches.")
    inputs, targets = batch
    return loss_fn(model(inputs), targets)


class WeightedLoss:
    """Gives a batch's loss and its weight among batches.

    The weight is the count of a (sum, count), or the denominator of one of torch's losses that is
    returned as it is. Otherwise it is the number of examples, which `checked` verifies.
    """

    def __init__(self, loss_of: Callable[[Any], Any], argument: str) -> None:
        """`argument` names the function through which the user can give (sum, count)."""
        self.loss_of, self.argument = loss_of, argument
        self.by_examples: bool | None = None  # known from the first batch on

    def __call__(self, batch: Any) -> tuple[Tensor, float]:
        with _TorchLosses() as seen:
            loss = self.loss_of(copy.copy(batch))  # it may pop the labels
        count = None
        if isinstance(loss, tuple) and len(loss) == 2:
            loss, count = loss[0] / float(loss[1]), float(loss[1])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError(f"Give a {self.argument} that returns one number, or (sum, count).")
        if count is None:
            count = seen.denominators.get(loss.grad_fn)
        if count != 0:
            by_examples = count is None
            if self.by_examples not in (None, by_examples):
                raise self._refusal("The loss is computed in different ways for different batches")
            self.by_examples = by_examples
        return loss, self._examples(batch) if count is None else count

    def checked(self, batches: Iterable[Any], gradient_of: Callable[..., Tensor]) -> Iterator:
        """Yield each batch, and once it is used, verify that examples were the right weight.

        Each half is joined to the first batch's first half, since a batch's own halves may be
        padded alike. Gradients are compared, since an untrained model's losses hardly differ.
        """
        first = None
        for batch in batches:
            yield batch
            if not self.by_examples:
                continue
            for half in self._halves(batch):
                if first is None:
                    first = half
                else:
                    self._check_sum(first, half, gradient_of)

    def _check_sum(self, a: Any, b: Any, gradient_of: Callable[..., Tensor]) -> None:
        try:
            both = _map_rows(lambda *tensors: torch.cat(tensors), a, b)
            parts = _map(torch.clone, a), _map(torch.clone, b), both  # a loss may work in place
            of_a, of_b, of_both = (gradient_of(self.loss_of, p) * self._examples(p) for p in parts)
        except Exception as error:  # the user's code may fail in any way on a batch that we made
            raise self._refusal("Parts of the batches could not be joined and run") from error
        adds_up = (of_a + of_b - of_both).norm() <= TOLERANCE * (of_a.norm() + of_b.norm())
        if not adds_up and of_both.isfinite().all():  # a diverged model is measured as NaN
            raise self._refusal("The loss was not seen to be a mean over examples")

    def _halves(self, batch: Any) -> list[Any]:
        examples = self._examples(batch)
        if examples == 1:
            return [batch]
        middle = examples // 2
        return [_map_rows(lambda t: t[:middle], batch), _map_rows(lambda t: t[middle:], batch)]

    def _examples(self, batch: Any) -> int:
        tensors: list[Tensor] = []
        _map_rows(tensors.append, batch)
        if not tensors:
            raise self._refusal("The batch has no tensor to count its examples by")
        return len(tensors[0])

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{cause}, so a batch's weight is unknown.\n"
            f"Give a {self.argument} that returns (sum, count), such as (loss * n, n) for n tokens."
        )


def _map(function: Callable, first: Any, *others: Any) -> Any:
    """Apply the function to the matching tensors of nested batches. All else is the first's."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, Mapping):
        result: Any = copy.copy(first) if isinstance(first, dict | UserDict) else {}
        for key in first:
            result[key] = _map(function, first[key], *(other[key] for other in others))
        return result
    if is_dataclass(first) and hasattr(first, "__dict__"):
        result = copy.copy(first)
        vars(result).update(_map(function, vars(first), *map(vars, others)))
        return result
    # A PackedSequence has no rows, and a part of it must stay on the CPU.
    if isinstance(first, list | tuple) and not isinstance(first, PackedSequence):
        values = [_map(function, *group) for group in zip(first, *others, strict=False)]
        return type(first)(*values) if hasattr(first, "_fields") else type(first)(values)
    return first


def _map_rows(function: Callable, *batches: Any) -> Any:
    """The same for the tensors that have rows."""
    return _map(lambda first, *others: function(first, *others) if first.ndim else first, *batches)


def _own_loss(outputs: Any) -> Tensor:
    if isinstance(outputs, Mapping):
        loss = outputs.get("loss")
    elif type(outputs) is tuple:  # from return_dict=False
        loss = outputs[0]
    else:
        loss = getattr(outputs, "loss", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError("The model returned no loss. Put labels in the batch, or give a loss_fn.")
    return loss


class _TorchLosses(TorchFunctionMode):
    """Notes the denominators of torch's losses, be they called by a module, a lambda or a model."""

    def __init__(self) -> None:
        super().__init__()
        self.denominators: dict[Any, float] = {}  # by grad_fn, which even `loss += x` replaces

    def __torch_function__(self, func: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if kwargs.get("reduction") in ("mean", "batchmean", "sum") and result.requires_grad:
            self.denominators[result.grad_fn] = _denominator(func, args, kwargs)
        return result


@torch.no_grad()
def _denominator(func: Callable, args: tuple, kwargs: dict[str, Any]) -> float:
    targets, weight = args[-1], kwargs.get("weight")
    if kwargs["reduction"] == "sum":
        return 1
    if kwargs["reduction"] == "batchmean":
        return len(args[0])
    if "ignore_index" in kwargs and not targets.is_floating_point():
        ignored = -100 if kwargs["ignore_index"] is None else kwargs["ignore_index"]
        classes = targets[targets != ignored]
        return len(classes) if weight is None else float(weight[classes.long()].sum())
    if func is nn.functional.mse_loss and weight is not None:
        return float(weight.sum())
    return func(*args, **kwargs | {"reduction": "none"}).numel()


class ExamplesApart(TorchFunctionMode):
    """Makes an example's loss independent of its batch: no batch statistics, and constant noise."""

    NOISE = (torch.rand, torch.randn, torch.rand_like, torch.randn_like, Tensor.normal_)

    def __torch_function__(self, func: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm and kwargs["training"]:
            return args[0].asinh()  # acts on each value alone, and keeps a deep model in range
        result = func(*args, **kwargs)
        return result.detach().fill_(0.5) if func in self.NOISE else result
