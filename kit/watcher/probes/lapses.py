"""What a probe notes where a loop contradicts itself. The check puts it into words."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from kit.watcher.probes.probe import Probe
from kit.watcher.probes.sites import Site

if TYPE_CHECKING:
    from kit.watcher.recorder import LoopRecorder


@dataclass
class Lapse:
    kind: str
    site: Site
    step: int  # at which it first showed
    names: list[str]  # of the weights or modules that it concerns
    facts: dict[str, Any] = field(default_factory=dict)


class LapseProbe(Probe):
    """A probe whose part of the evidence is a list of lapses, one for each kind and site."""

    def __init__(self, loop: LoopRecorder) -> None:
        super().__init__(loop)
        self._noted: dict[tuple[str, Site], tuple[Lapse, list[Tensor | nn.Module]]] = {}

    def note(
        self, kind: str, site: Site, things: Iterable[Tensor | nn.Module] = (), **facts: Any
    ) -> None:
        lapse = Lapse(kind, site, self.loop.number, [], facts)
        self._noted.setdefault((kind, site), (lapse, list(things)))

    def so_far(self) -> list[Lapse]:
        """Return the result as if the loop ended here. A habit that it seems to have may pass."""
        noted = dict(self._noted)
        try:
            return self.result()
        finally:
            self._noted = noted

    def result(self) -> list[Lapse]:
        for lapse, things in self._noted.values():  # naming is too slow for a timed step
            lapse.names = sorted({self.loop.names.of(thing) or "model" for thing in things})
        return [lapse for lapse, _ in self._noted.values()]
