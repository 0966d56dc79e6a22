"""The notebooks' figures. Each function returns a picture for its cell to show."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from kit.checks.locating.locate import Located
from kit.checks.step.experiment import Experiment
from kit.checks.step.health import held_out_loss
from kit.checks.step.parity import deciding_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEVICE, _REFERENCE, _LIMIT, _QUIET = "#1f6feb", "#24292f", "#cf222e", "#8c959f"


@dataclass(repr=False)
class Picture:
    png: bytes
    title: str

    def __repr__(self) -> str:
        return self.title

    def _repr_png_(self) -> bytes:
        return self.png


def new_figure(height: float = 3.2) -> Figure:
    # Without pyplot there is no global state, and no need for a display.
    from matplotlib.figure import Figure

    return Figure(figsize=(9, height), dpi=100, layout="constrained")


def to_picture(figure: Figure, title: str) -> Picture:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize=8)
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return Picture(png.getvalue(), title)


def plot_loss(experiment: Experiment) -> Picture:
    """Loss against the reference, and beside it each step's time."""
    training, checked = experiment.training, experiment.parity.losses
    steps = range(1, len(training.steps.losses) + 1)
    figure = new_figure()
    loss, time = figure.subplots(1, 2, width_ratios=[3, 2])
    loss.plot(steps, training.steps.losses, color=_DEVICE, alpha=0.5, label="training")
    held_out = [held_out_loss(training.held_out_before), held_out_loss(training.held_out_after)]
    loss.plot([0, len(steps)], held_out, "s", color=_QUIET, label="held out")
    on_device, true = zip(*checked.values(), strict=True)
    loss.plot(list(checked), on_device, ".", color=_DEVICE, label="checked steps: device")
    loss.plot(list(checked), true, "o", color=_REFERENCE, mfc="none", ms=9, label="float64")
    loss.set(title="Loss", xlabel="step")
    milliseconds = [1e3 * seconds for seconds in training.timing.step_seconds]
    warm = training.timing.warmup_steps
    time.plot(steps[:warm], milliseconds[:warm], "x", color=_QUIET, label="warm-up")
    time.plot(steps[warm:], milliseconds[warm:], ".", color=_DEVICE, label="steady")
    time.set(title="Step time (ms)", xlabel="step", yscale="log")
    return to_picture(figure, "Loss and step time")


def plot_errors(experiment: Experiment) -> Picture:
    """Each gradient's error and limit, in the order of the model's layers."""
    parity = experiment.parity
    errors = deciding_errors("gradients", parity.gradients, parity.precision)
    places = range(len(errors))
    figure = new_figure(4.2)
    axes = figure.subplots()
    axes.plot(places, _visible([e.limit for e in errors]), "_", color=_LIMIT, label="limit")
    noise = _visible([e.noise for e in errors])
    axes.plot(places, noise, "o", color=_QUIET, mfc="none", ms=5, label=f"CPU, {parity.precision}")
    axes.plot(places, _visible([e.error for e in errors]), ".", color=_DEVICE, label="device")
    ticks = places[:: math.ceil(len(errors) / 12)]
    axes.set_xticks(ticks, [errors[n].where[-40:] for n in ticks], rotation=25, ha="right", size=7)
    axes.set(title="Gradient error by layer", ylabel="relative to float64", yscale="log")
    return to_picture(figure, "Gradient error by layer")


def plot_depth(located: Located) -> Picture:
    """Each module's error in the order of running: forward, then backward."""
    figure = new_figure()
    passes = {"forward": located.forward, "backward": located.backward}
    for axes, (direction, calls) in zip(
        figure.subplots(1, 2, sharey=True), passes.items(), strict=True
    ):
        results = {call.call: call.result for call in calls if call.result}
        axes.plot(_visible([r.limit for r in results.values()]), "_", color=_LIMIT, label="limit")
        axes.plot(_visible([r.error for r in results.values()]), ".", color=_DEVICE, label="device")
        if direction == located.direction and located.culprit.call in results:
            place = list(results).index(located.culprit.call)
            axes.axvline(place, color=_QUIET, linestyle=":", label=located.module[-40:] or "model")
        axes.set(title=f"Error by depth, {direction}", xlabel="module call", yscale="log")
    return to_picture(figure, "Error by depth")


def plot_images(images: torch.Tensor, captions: Sequence[object]) -> Picture:
    """The first few images of a batch, stretched to the visible range."""
    images = images[:8].float()
    images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-6)
    figure = new_figure(1.6)
    for n, axes in enumerate(figure.subplots(1, 8)):
        axes.set_axis_off()
        if n < len(images):
            axes.imshow(images[n].expand(3, -1, -1).permute(1, 2, 0).numpy())
            axes.set_title(textwrap.fill(str(captions[n])[:48], 16), size=8, parse_math=False)
    return to_picture(figure, "Images of the first batch")


def _visible(errors: Sequence[float]) -> list[float]:
    """A log axis can show neither an exact zero nor NaN."""
    return [max(error, 1e-10) if math.isfinite(error) else 1e3 for error in errors]
