"""Record a model's passes, and judge them: does it drop when the schedule says so, and only then?

The trainer records trial passes for this, and DropoutScheduler the user's own updates.
"""

import inspect
import re
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from early_late.dropout.head import is_weight_layer
from early_late.dropout.layers import Dropout
from early_late.dropout.sites import Site, find_sites, is_chosen

# The functions that drop, and those from which a hand-written mask is made. Gaussian noise is not.
DROPPING = re.compile(r"drop|attention|bernoulli")
UNIFORM = re.compile(r"rand(_like|int|perm)?|uniform_")
KIND_CALLS = {"dropout": ("dropout", "attention", "bernoulli"), "stochastic_depth": ("bernoulli",)}
MAX_PASSES = 1000  # of one recording, which a loop that never calls step() would not end
FEWEST_LAYERS = 3  # with one hidden layer, the input of the head is the only place for dropout


@dataclass(frozen=True)
class Draw:
    module: nn.Module  # the innermost one that was running
    name: str  # as `exclude` takes it: the module's, then "forward"
    function: str
    layers_before: int  # the linear and convolution layers that had run
    is_compiled: bool  # or would be, were it not recorded


class Recording(TorchFunctionMode):
    """Notes which modules run in training, and which of them draw random numbers.

    It uses torch's global hooks, so that the model can be copied or saved meanwhile.
    """

    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.devices = {parameter.device for parameter in model.parameters()}
        self.passes = 0
        self.called: set[nn.Module] = set()
        self.draws: list[Draw] = []
        self.depths: dict[nn.Module, int] = {}  # of the weight layers, by their first calls
        self.running: list[nn.Module] = []
        self.layers_before = 0
        self.cleanup = ExitStack()
        self.cleanup.enter_context(register_module_forward_pre_hook(self.enter))
        self.cleanup.enter_context(register_module_forward_hook(self.leave, always_call=True))

    def close(self) -> None:
        self.names = {}
        if self.running:  # Ctrl-C skips the hooks that end a call
            self.running.clear()
            self.__exit__(None, None, None)
        self.cleanup.close()

    def enter(self, module: nn.Module, *_: Any) -> None:
        if id(module) not in self.names or not (module.training or self.running):
            return
        if not self.running:
            self.__enter__()
        self.running.append(module)
        if module.training:
            self.called.add(module)
        if is_weight_layer(module):
            self.layers_before = self.depths.setdefault(module, len(self.depths) + 1)

    def leave(self, module: nn.Module, *_: Any) -> None:
        if not self.running or self.running[-1] is not module:
            return
        self.running.pop()
        if not self.running:
            self.__exit__(None, None, None)
            self.passes += 1
            if self.passes == MAX_PASSES:
                self.close()

    def __torch_function__(self, func: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        function = getattr(func, "__name__", "")
        may_drop = DROPPING.search(function) or UNIFORM.fullmatch(function)
        if not may_drop or _is_certain(function, args, kwargs):
            return func(*args, **kwargs)
        before = self._random_states(kwargs)
        result = func(*args, **kwargs)
        if self._random_states(kwargs) != before:
            module = self.running[-1]
            name = f"{self.names[id(module)]}.forward".replace("_orig_mod.", "").lstrip(".")
            self.draws.append(Draw(module, name, function, self.layers_before, _is_compiled()))
        return result

    def _random_states(self, kwargs: dict[str, Any]) -> list[bytes]:
        states = [torch.get_rng_state()]
        for device in self.devices:
            if device.type in ("cuda", "mps", "xpu"):
                states.append(torch.get_device_module(device).get_rng_state(device))
        if kwargs.get("generator"):
            states.append(kwargs["generator"].get_state())
        return [state.numpy().tobytes() for state in states]


@dataclass
class DropoutCheck:
    model: nn.Module
    sites: list[Site]  # those that are scheduled
    kind: str  # that must be off at a rate of zero
    include: Sequence[str]
    exclude: Sequence[str]

    def stays_on(self, recording: Recording) -> list[str]:
        """What the user has left dropping in a pass at rate zero. Raises if anything else drops."""
        left_on = self._left_on()
        should_be_off = partial(is_chosen, include=self.include, exclude=self.exclude)
        names = [site.name for site in left_on]
        for site in left_on:
            if self.sites and site.kind == self.kind and should_be_off(site.name):
                raise ValueError(
                    f"The model made {site.name} as it ran, so no schedule reaches it.\n"
                    "Make it once, in __init__."
                )
        for draw in recording.draws:
            is_explained = any(_explains(site, draw, recording) for site in left_on)
            if is_explained or not DROPPING.search(draw.function):
                continue
            if _is_of_kind(draw, self.kind) and should_be_off(draw.name):
                raise ValueError(
                    f"{type(draw.module).__name__} still calls {draw.function} when every rate is "
                    "zero, so no schedule reaches it.\nBuild it with a rate of 0, name the number "
                    f"that holds its rate in include, or leave it on with exclude=[{draw.name!r}]."
                )
            names.append(draw.name)
        return list(dict.fromkeys(names))

    def has_dropped(self, recording: Recording) -> bool:
        """Given a pass at a rate above zero, whether the schedule acted in it."""
        # cuDNN's recurrent layers have a generator of their own, so no draw of theirs shows.
        trusted = [s for s in self.sites if s.is_layer or isinstance(s.module, nn.RNNBase)]
        was_called = any(site.share and site.module in recording.called for site in trusted)
        return was_called or bool(self._masks(recording))

    def reaches_only_the_head(self, recording: Recording) -> bool:
        for site in self.sites:
            if site.kind != "dropout" or isinstance(site.module, nn.RNNBase):
                return False
        layers = len(recording.depths)
        places = {draw.layers_before for draw in self._masks(recording)}
        return layers >= FEWEST_LAYERS and places == {layers - 1}

    def recompiles(self, recording: Recording) -> bool:
        """Whether compiled code holds a rate as a constant. Only our own layer uses a tensor."""
        has_floats = not all(isinstance(site.owner, Dropout) for site in self.sites)
        return has_floats and any(draw.is_compiled for draw in self._masks(recording))

    def _masks(self, recording: Recording) -> list[Draw]:
        """The draws that the scheduled rates may have caused."""
        scheduled = {site.module for site in self.sites}
        not_ours = {site.module for site in self._left_on()} - scheduled
        inside = {inner for module in scheduled for inner in module.modules()}
        # Fused attention reads a layer's rate without calling it, so its draw lies outside.
        return [
            draw
            for draw in recording.draws
            if draw.module not in not_ours
            and (draw.module in inside or DROPPING.search(draw.function))
        ]

    def _left_on(self) -> list[Site]:
        scheduled = {(id(site.owner), site.attribute) for site in self.sites}
        on = [site for site in find_sites(self.model) if site.rate]
        return [site for site in on if (id(site.owner), site.attribute) not in scheduled]


def _is_compiled() -> bool:
    """Whether we were called through torch.compile, in any of its forms."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in frames)


def _is_of_kind(draw: Draw, kind: str) -> bool:
    return any(word in draw.function for word in KIND_CALLS.get(kind, ()))


def _explains(site: Site, draw: Draw, recording: Recording) -> bool:
    """Whether the draw may be this site's."""
    if site.is_layer and site.module in recording.called:
        return site.module is draw.module
    # A number is read by its own module, and an uncalled layer's rate by its parent.
    holders = draw.module.children() if site.is_layer else [draw.module]
    return site.module in holders and _is_of_kind(draw, site.kind)


def _is_certain(function: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether it is a mask that keeps all or nothing. `bernoulli` draws even then."""
    if "bernoulli" not in function:
        return False
    if "p" in kwargs or len(args) > 1:
        chance = kwargs["p"] if "p" in kwargs else args[1]
    else:
        chance = args[0] if args and function == "bernoulli" else 0.5
    chances = torch.as_tensor(chance)
    return bool(((chances == 0) | (chances == 1)).all())
