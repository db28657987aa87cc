"""Find every place in a model that holds a drop rate."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from early_late.dropout.dilution import (
    InputDropout,
    WeightDropout,
    attach_input_dropout,
    attach_weight_dropout,
)
from early_late.dropout.layers import Dropout
from early_late.dropout.schedules import KINDS

# Plain numbers that a forward pass hands to F.dropout: dropout, attention_dropout, drop_rate, ...
RATE_ATTRIBUTE = re.compile(r"(\w+_)?(dropout|p?drop)(_p|_prob|_rate|_ratio)?")

HOW_TO_BUILD = {
    "dropout": "Add torch.nn.Dropout layers (of any rate) where it should drop.",
    "stochastic_depth": "Build it with a drop path above 0, as in timm.create_model(name, "
    "drop_path_rate=0.1): at 0, timm and Transformers leave the layers out.",
    "drop_connect": "It needs a linear or convolution layer before its output layer.",
}


@dataclass
class Site:
    name: str
    kind: str
    owner: nn.Module
    attribute: str
    share: float = 1.0  # of the scheduled rate: stochastic depth grows with depth

    @property
    def is_a_guess(self) -> bool:
        """Found by an attribute's name alone, on a module that is not torch's own."""
        known = isinstance(self.owner, nn.RNNBase | nn.MultiheadAttention)
        return not known and self.attribute not in ("p", "drop_prob", "prob")

    def set_rate(self, rate: float) -> None:
        setattr(self.owner, self.attribute, rate * self.share)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DDP, DataParallel and torch.compile wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def find_sites(model: nn.Module) -> list[Site]:
    """The sites of all kinds, in the order of the model's modules."""
    modules = dict(unwrap(model).named_modules())
    blocks = [module for module in modules.values() if _is_residual_block(module)]
    depth = {
        child: index / (len(blocks) - 1) if len(blocks) > 1 else 1.0
        for index, block in enumerate(blocks)
        for child in block.children()
    }
    sites = []
    for name, module in modules.items():
        for suffix, kind, owner, attribute in _rates_in(module):
            parts = [part for part in [*name.split("."), suffix] if part not in ("", "_orig_mod")]
            share = depth.get(module, 1.0) if _is_drop_path(module) else 1.0
            sites.append(Site(".".join(parts), kind, owner, attribute, share))
    return sites


def select_sites(
    model: nn.Module,
    kind: str,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    head: nn.Module | None = None,
) -> list[Site]:
    """The sites to schedule, with hooks attached where the kind needs them. Never empty."""
    if kind not in KINDS:
        raise ValueError(f"Unknown kind {kind!r}. Use one of {', '.join(KINDS)}.")
    model = unwrap(model)
    if kind == "drop_connect":
        attach_weight_dropout(model, head)
    if kind == "input":
        named = [module for name, module in model.named_modules() if name in include]
        for host in named or [model]:
            attach_input_dropout(host)
    found = [site for site in find_sites(model) if site.kind == kind]
    if not found:
        raise ValueError(
            f"{type(model).__name__} has nothing to schedule as {kind}. {HOW_TO_BUILD[kind]}"
        )
    for pattern in [*include, *exclude]:
        if not any(_matches(site, [pattern]) for site in found):
            names = ", ".join(site.name for site in found[:5])
            raise ValueError(f"{pattern!r} matches no {kind} layer. The first ones are: {names}.")
    chosen = [s for s in found if _matches(s, include or ["*"]) and not _matches(s, exclude)]
    if not any(site.share for site in chosen):
        raise ValueError("include and exclude leave nothing to schedule. Loosen them.")
    return chosen


@contextmanager
def nothing_dropped(model: nn.Module) -> Iterator[None]:
    """Set every rate to zero for a while. Unlike eval(), this leaves BatchNorm as it trains."""
    rates = [(site, getattr(site.owner, site.attribute)) for site in find_sites(model)]
    try:
        for site, _ in rates:
            site.set_rate(0.0)
        yield
    finally:
        for site, rate in rates:
            setattr(site.owner, site.attribute, rate)


def _matches(site: Site, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(site.name, p) or fnmatchcase(site.name, f"{p}.*") for p in patterns)


def _is_drop_path(module: nn.Module) -> bool:
    if isinstance(module, Dropout):
        return module.per_sample
    return any(word in type(module).__name__ for word in ("DropPath", "StochasticDepth"))


def _is_residual_block(module: nn.Module) -> bool:
    # A block whose rate is 0 keeps the attribute, as Identity or None, and its place in the ramp.
    has_slot = hasattr(module, "drop_path") or hasattr(module, "drop_path1")
    return has_slot or any(_is_drop_path(child) for child in module.children())


def _rates_in(module: nn.Module) -> Iterator[tuple[str, str, nn.Module, str]]:
    """(name suffix, kind, owner, attribute) of each rate that this module itself holds."""
    if isinstance(module, nn.RNNBase) and module.num_layers == 1:
        return  # its dropout sits between layers
    if _is_drop_path(module) or "Drop" in type(module).__name__ or _is_torch_dropout(module):
        kind = "stochastic_depth" if _is_drop_path(module) else "dropout"
        for attribute in ("p", "drop_prob", "prob"):
            if _is_rate(getattr(module, attribute, None)):
                yield "", kind, module, attribute
                return
    for attribute, value in vars(module).items():
        if isinstance(value, InputDropout):
            yield "input", "input", value, "p"
        elif isinstance(value, WeightDropout):
            yield "weight", "drop_connect", value, "p"
        elif _is_rate(value) and attribute == "layerdrop":
            yield attribute, "stochastic_depth", module, attribute
        elif _is_rate(value) and RATE_ATTRIBUTE.fullmatch(attribute):
            yield attribute, "dropout", module, attribute


def _is_torch_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
