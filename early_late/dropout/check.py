"""Judge a recorded pass: is dropout on when the schedule says so, and off when it does not?

The trainer records trial passes for this, and DropoutScheduler the user's own updates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from early_late.dropout.recording import DROPPING, Draw, Recording
from early_late.dropout.sites import Site, find_sites, name_matches

# With one hidden layer, the input of the head is the only place for dropout.
FEWEST_LAYERS = 3
# For each kind of dropping, the functions of torch that do it.
FUNCTIONS = {"dropout": ("dropout", "attention", "bernoulli"), "stochastic_depth": ("bernoulli",)}


@dataclass
class DropoutCheck:
    model: nn.Module
    sites: list[Site]  # those that are scheduled
    kind: str  # that must be off at a rate of zero
    include: Sequence[str]
    exclude: Sequence[str]

    def stays_on(self, recording: Recording) -> list[str]:
        """Given a pass at a rate of zero, the names of what the user has left dropping.

        Raises:
            ValueError: if anything else dropped.
        """
        left_on = self._left_on()
        names = [site.name for site in left_on]
        for site in left_on:
            if self.sites and site.kind == self.kind and not self._is_left_out(site.name):
                raise ValueError(
                    f"The model made {site.name} as it ran, so no schedule reaches it.\n"
                    f"Build it from the start, or leave it on with exclude=[{site.name}]."
                )
        for draw in recording.draws:
            is_explained = any(_explains(site, draw, recording) for site in left_on)
            if is_explained or not DROPPING.search(draw.function):
                continue
            if _is_of_kind(draw, self.kind) and not self._is_left_out(draw.name):
                raise ValueError(
                    f"{type(draw.module).__name__} still calls {draw.function} when every rate is "
                    "zero, so no schedule reaches it.\nBuild it with a rate of 0, name the number "
                    f"that holds its rate in include, or leave it on with exclude=[{draw.name}]."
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
        if any(
            site.kind != "dropout" or isinstance(site.module, nn.RNNBase) for site in self.sites
        ):
            return False
        layers = len(recording.weight_layers)
        places = {draw.layers_before for draw in self._masks(recording)}
        return layers >= FEWEST_LAYERS and places == {layers - 1}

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

    def _is_left_out(self, name: str) -> bool:
        is_included = name_matches(name, self.include or ["*"])
        return not is_included or name_matches(name, self.exclude)


def _is_of_kind(draw: Draw, kind: str) -> bool:
    return any(word in draw.function for word in FUNCTIONS.get(kind, ()))


def _explains(site: Site, draw: Draw, recording: Recording) -> bool:
    """Whether the draw may be this site's."""
    if not site.is_layer:
        return site.module is draw.module and _is_of_kind(draw, site.kind)
    if site.module in recording.called:
        return site.module is draw.module
    return site.module in draw.module.children() and _is_of_kind(draw, site.kind)  # fused
