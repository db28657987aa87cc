"""Find every place in a model that holds a drop rate."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils.parametrize import is_parametrized

from early_late.dropout.dilution import InputDropout, WeightDropout, hook_input, hook_weights
from early_late.dropout.layers import Dropout
from early_late.dropout.schedules import KINDS

# Besides torch's own layers, a rate is known by its layer's class name, or by its own name.
LAYER_NAMES = {
    "dropout": re.compile(r"DropBlock|StableDropout"),
    "stochastic_depth": re.compile(r"Drop_?Path|Stochastic_?Depth", re.IGNORECASE),
}
NUMBER_NAMES = {
    "dropout": re.compile(
        r"((attention|attn|hidden|activation|resid|residual|proj|mlp|ffn|emb|embd|embedding)_)?"
        r"(dropout|p?drop)(_p|_rate)?"
    ),
    "stochastic_depth": re.compile(
        r"(drop_?path|stochastic_?depth)(_p|_prob|_rate)?|sample_drop_ratio|layerdrop"
    ),
}
# Transformers' speech models read these from their config at every pass.
CONFIG_NAMES = ("layerdrop", "speech_encoder_layerdrop")
LAYER_RATE = re.compile(r"p|prob|rate|drop(_path)?(_p|_prob|_rate|_ratio)?")

HOW_TO_BUILD = {
    "dropout": "Add torch.nn.Dropout layers (of any rate), or name a rate of yours in include.",
    "stochastic_depth": "Build it with a drop path above 0, as in timm.create_model(name, "
    "drop_path_rate=0.1): at 0, timm and Transformers leave the layers out.",
    "drop_connect": "It needs a linear or convolution layer before its output layer.",
}


class NothingToSchedule(ValueError):
    pass


@dataclass
class Site:
    name: str
    kind: str
    module: nn.Module  # its place in the model
    owner: Any  # holds the rate: the module itself, its config, or a hook on it
    attribute: str
    share: float = 1.0  # of the scheduled rate: stochastic depth grows with depth

    @property
    def is_layer(self) -> bool:
        """Whether the module does nothing but drop, as against a block that holds a number."""
        return self.owner is self.module and self.attribute == _layer_rate(self.module)

    @property
    def rate(self) -> float:
        return getattr(self.owner, self.attribute)

    def set_rate(self, rate: float) -> None:
        if self.rate != rate * self.share:  # setting a module's attribute is slow
            setattr(self.owner, self.attribute, rate * self.share)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DDP, DataParallel and torch.compile wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def find_sites(model: nn.Module) -> list[Site]:
    """The sites of all kinds, in the order of the model's modules."""
    model = unwrap(model)
    distinct: dict[tuple[int, str], Site] = {}  # many modules may hold one config
    for name, module in model.named_modules():
        for site in _sites_in(name, module):
            distinct.setdefault((id(site.owner), site.attribute), site)
    sites = list(distinct.values())
    _ramp_by_depth(sites, list(model.modules()))
    return sites


def select_sites(
    model: nn.Module,
    kind: str,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    head: str | None = None,
) -> list[Site]:
    """The sites to schedule, with hooks attached where the kind needs them. Never empty."""
    if kind not in KINDS:
        raise ValueError(f"Unknown kind {kind!r}. Use one of {', '.join(KINDS)}.")
    model = unwrap(model)
    if kind == "dropout" and not include:
        _refuse_lora_without_dropout(model)
    if kind == "drop_connect":
        hook_weights(model, head)
    if kind == "input":
        named = [module for name, module in model.named_modules() if name in include]
        for host in named or [model]:
            hook_input(host)
    mark_included_rates(model, kind, include)
    found = [site for site in find_sites(model) if site.kind == kind]
    if not found:
        raise NothingToSchedule(
            f"{type(model).__name__} has nothing to schedule as {kind}. {HOW_TO_BUILD[kind]}"
        )
    names = [site.name for site in found]
    calls = [_join(name, "forward") for name, _ in model.named_modules()]  # may be left dropping
    for patterns, known in ((include, names), (exclude, names + calls)):
        for pattern in patterns:
            if not any(name_matches(name, [pattern]) for name in known):
                first = ", ".join(names[:5])
                raise ValueError(f"{pattern!r} matches no {kind} layer. The first are: {first}.")
    chosen = [site for site in found if is_chosen(site.name, include, exclude)]
    if not any(site.share for site in chosen):
        raise NothingToSchedule("include and exclude leave nothing to schedule. Loosen them.")
    for site in chosen:
        if kind == "drop_connect" and is_parametrized(site.module, "weight"):
            raise ValueError(f"drop_connect cannot reach the parametrized {site.name}. Exclude it.")
    return chosen


def mark_included_rates(model: nn.Module, kind: str, include: Sequence[str]) -> None:
    """Make sites of the numbers that `include` names outright, not by a parent or a final `*`.

    The mark stays on the module, so that `nothing_dropped` finds them too.
    """
    if kind not in ("dropout", "stochastic_depth"):
        return
    for prefix, module in model.named_modules():
        for attribute, name in _numbers_in(prefix, module).items():
            last = name.rpartition(".")[2]
            is_named = any(fnmatchcase(name, p) and p.rpartition(".")[2] == last for p in include)
            is_known_layer = _layer_rate(module) and _kind(module, attribute)
            if is_named and not is_known_layer:
                vars(module).setdefault("included_rates", {})[attribute] = kind


@contextmanager
def nothing_dropped(model: nn.Module) -> Iterator[None]:
    """Set every rate to zero for a while. Unlike eval(), this leaves BatchNorm as it trains."""
    rates = [(site, site.rate) for site in find_sites(model)]
    try:
        for site, _ in rates:
            site.set_rate(0.0)
        yield
    finally:
        for site, rate in rates:
            setattr(site.owner, site.attribute, rate)


def is_chosen(name: str, include: Sequence[str], exclude: Sequence[str]) -> bool:
    return name_matches(name, include or ["*"]) and not name_matches(name, exclude)


def name_matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern fits the name, or that of one of its parents."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def _refuse_lora_without_dropout(model: nn.Module) -> None:
    slots = [layer for name, layer in model.named_modules() if ".lora_dropout." in f".{name}"]
    if slots and all(isinstance(layer, nn.Identity) for layer in slots):
        raise NothingToSchedule(
            "With lora_dropout=0 the adapters have no dropout layers. Build them with a "
            "lora_dropout above 0, or choose the frozen base model's layers with include."
        )


def _ramp_by_depth(sites: list[Site], modules: list[nn.Module]) -> None:
    """Give stochastic depth a share that grows from 0 in the first block to 1 in the last."""
    parents = {child: module for module in modules for child in module.children()}
    ramped = [s for s in sites if s.kind == "stochastic_depth" and "layerdrop" not in s.attribute]
    block_of = [parents.get(site.module) if site.is_layer else site.module for site in ramped]
    # A block whose rate is 0 keeps the attribute, as Identity or None, and its place in the ramp.
    blocks = [
        module
        for module in modules
        if module in block_of or hasattr(module, "drop_path") or hasattr(module, "drop_path1")
    ]
    # A whole model or stage may keep the number that it was built with, and is no block.
    for holder in {site.module for site in ramped if not site.is_layer}:
        if any(inner in blocks for inner in holder.modules() if inner is not holder):
            blocks.remove(holder)
    if len(blocks) > 1:
        for site, block in zip(ramped, block_of, strict=True):
            site.share = blocks.index(block) / (len(blocks) - 1) if block in blocks else 1.0


def _sites_in(prefix: str, module: nn.Module) -> Iterator[Site]:
    included = vars(module).get("included_rates", {})
    for attribute, name in _numbers_in(prefix, module).items():
        if kind := included.get(attribute) or _kind(module, attribute):
            yield Site(name, kind, module, module, attribute)
    config = vars(module).get("config")
    for attribute in CONFIG_NAMES:
        if _is_rate(getattr(config, attribute, None)):
            name = _join(prefix, f"config.{attribute}")
            yield Site(name, "stochastic_depth", module, config, attribute)
    for hook in vars(module).values():
        if isinstance(hook, InputDropout):
            yield Site(_join(prefix, "input"), "input", module, hook, "p")
        elif isinstance(hook, WeightDropout):
            yield Site(_join(prefix, "weight"), "drop_connect", module, hook, "p")


def _numbers_in(prefix: str, module: nn.Module) -> dict[str, str]:
    """The attributes that could be rates, each with its name in the model."""
    if attribute := _layer_rate(module):
        return {attribute: _join(prefix)}
    return {key: _join(prefix, key) for key, value in vars(module).items() if _is_rate(value)}


def _kind(module: nn.Module, attribute: str) -> str | None:
    if isinstance(module, Dropout):
        return "stochastic_depth" if module.per_sample else "dropout"
    if isinstance(module, nn.RNNBase) and module.num_layers == 1:
        return None  # its dropout sits between layers
    if attribute == _layer_rate(module):
        for kind, names in LAYER_NAMES.items():
            if names.search(type(module).__name__):
                return kind
        if isinstance(module, _DropoutNd):
            return "dropout"
    return next((kind for kind, names in NUMBER_NAMES.items() if names.fullmatch(attribute)), None)


def _layer_rate(module: nn.Module) -> str | None:
    """The attribute that holds the rate, if the module is a dropping layer of any sort."""
    if isinstance(module, Dropout | _DropoutNd):
        return "p" if _is_rate(module.p) else None
    if re.search("Drop|StochasticDepth", type(module).__name__):
        for key, value in vars(module).items():
            if LAYER_RATE.fullmatch(key) and _is_rate(value):
                return key
    return None


def _join(prefix: str, suffix: str = "") -> str:
    return ".".join(part for part in [*prefix.split("."), suffix] if part not in ("", "_orig_mod"))


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
