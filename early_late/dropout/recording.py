"""Record which of a model's modules run in training, and which of them draw random numbers."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from early_late.dropout.head import is_weight_layer

# The functions that drop, and those from which a hand-written mask is made. Gaussian noise is not.
DROPPING = re.compile(r"drop|attention|bernoulli")
UNIFORM = re.compile(r"rand(_like|int|perm)?|uniform_")


@dataclass(frozen=True)
class Draw:
    module: nn.Module  # the innermost one that was running
    name: str  # as `exclude` takes it: the module's, then "forward"
    function: str
    layers_before: int  # the linear and convolution layers that had run


class Recording:
    """Uses torch's global hooks, so that the model can be copied, saved or scripted meanwhile."""

    def __init__(self, model: nn.Module, max_calls: int = 1000) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.devices = {torch.device("cpu"), *(p.device for p in model.parameters())}
        self.calls_left = max_calls  # from outside the model; a loop may never end the recording
        self.called: set[nn.Module] = set()
        self.draws: list[Draw] = []
        self.weight_layers: list[nn.Module] = []  # in the order of their first calls
        self.saw_scripted = False
        self.running: list[nn.Module] = []
        self.layers_before = 0
        self.mode = _Intercept(self._call)
        self.cleanup = ExitStack()
        self.cleanup.enter_context(register_module_forward_pre_hook(self.enter))
        self.cleanup.enter_context(register_module_forward_hook(self.leave, always_call=True))

    def close(self) -> None:
        self.names = {}
        if self.running:  # Ctrl-C skips the hooks that end a call
            self.running.clear()
            self.mode.__exit__(None, None, None)
        self.cleanup.close()

    def enter(self, module: nn.Module, *_: Any) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.saw_scripted = True
        if id(module) not in self.names or not (module.training or self.running):
            return
        if not self.running:
            self.mode.__enter__()
        self.running.append(module)
        if module.training:
            self.called.add(module)
        if is_weight_layer(module):
            if module not in self.weight_layers:
                self.weight_layers.append(module)
            self.layers_before = self.weight_layers.index(module) + 1

    def leave(self, module: nn.Module, *_: Any) -> None:
        if not self.running or self.running[-1] is not module:
            return
        self.running.pop()
        if not self.running:
            self.mode.__exit__(None, None, None)
            self.calls_left -= 1
            if self.calls_left == 0:
                self.close()

    def _call(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        function = getattr(func, "__name__", "")
        may_drop = DROPPING.search(function) or UNIFORM.fullmatch(function)
        if not may_drop or _is_certain(function, args, kwargs):
            return func(*args, **kwargs)
        before = self._random_states(kwargs)
        result = func(*args, **kwargs)
        if self._random_states(kwargs) != before:
            module = self.running[-1]
            name = f"{self.names[id(module)]}.forward".replace("_orig_mod.", "").lstrip(".")
            self.draws.append(Draw(module, name, function, self.layers_before))
        return result

    def _random_states(self, kwargs: dict[str, Any]) -> list[bytes]:
        states = [torch.get_rng_state()]
        for device in self.devices:
            if device.type in ("cuda", "mps", "xpu"):
                states.append(torch.get_device_module(device).get_rng_state(device))
        if kwargs.get("generator"):
            states.append(kwargs["generator"].get_state())
        return [state.numpy().tobytes() for state in states]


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


class _Intercept(TorchFunctionMode):
    def __init__(self, call: Callable[[Callable, tuple, dict], Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.call(func, args, kwargs or {})
