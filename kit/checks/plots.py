"""The notebooks' figures. Each function returns a picture for its cell to show."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kit.checks.display import Picture

if TYPE_CHECKING:  # a script's errors are plotted in a process that has no torch
    import torch
    from matplotlib.figure import Figure

    from kit.replay.parity import Parity
    from kit.watcher.evidence import Evidence

DEVICE, REFERENCE, LIMIT, QUIET = "#1f6feb", "#24292f", "#cf222e", "#8c959f"


@dataclass
class GradientErrors:
    """Each gradient's error, in the order of the model's layers."""

    precision: str
    places: list[str]
    errors: list[float]
    limits: list[float]
    noises: list[float]  # the CPU's own errors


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


def plot_loss(evidence: Evidence) -> Picture:
    """Plot the loss against the reference's, and beside it each step's time."""
    from kit.watcher.recipe.evaluation import mean_loss

    timed, parity, evaluated = evidence.timed, evidence.parity, evidence.evaluated
    losses = [evidence.losses[f"loss at step {number}"] for number in timed.numbers]
    checked = {(n - 1) * parity.batches_a_step + 1: pair for n, pair in parity.losses.items()}
    steps = timed.numbers
    figure = new_figure()
    loss, time = figure.subplots(1, 2, width_ratios=[3, 2])
    loss.plot(steps, losses, color=DEVICE, alpha=0.5, label="training")
    held_out = [mean_loss(evaluated.before), mean_loss(evaluated.after)]
    loss.plot([0, len(steps)], held_out, "s", color=QUIET, label="held out")
    if checked:  # sampled steps have no float64 loss
        on_device, true = zip(*checked.values(), strict=True)
        loss.plot(list(checked), on_device, ".", color=DEVICE, label="checked steps: device")
        loss.plot(list(checked), true, "o", color=REFERENCE, mfc="none", ms=9, label="float64")
    loss.set(title="Loss", xlabel="step")
    milliseconds = [1e3 * seconds for seconds in timed.seconds]
    warm = timed.warmup
    time.plot(steps[:warm], milliseconds[:warm], "x", color=QUIET, label="warm-up")
    time.plot(steps[warm:], milliseconds[warm:], ".", color=DEVICE, label="steady")
    time.set(title="Step time (ms)", xlabel="step", yscale="log")
    return to_picture(figure, "Loss and step time")


def plot_errors(evidence: Evidence) -> Picture:
    """Plot each gradient's error and limit, in the order of the model's layers."""
    return plot_gradient_errors(gradient_errors(evidence.parity))


def gradient_errors(parity: Parity) -> GradientErrors:
    errors = parity.deciding("gradients")
    columns = ([getattr(e, key) for e in errors] for key in ("where", "error", "limit", "noise"))
    return GradientErrors(parity.precision, *columns)


def plot_gradient_errors(found: GradientErrors) -> Picture:
    places = range(len(found.places))
    figure = new_figure(4.2)
    axes = figure.subplots()
    axes.plot(places, visible(found.limits), "_", color=LIMIT, label="limit")
    noise = visible(found.noises)
    axes.plot(places, noise, "o", color=QUIET, mfc="none", ms=5, label=f"CPU, {found.precision}")
    axes.plot(places, visible(found.errors), ".", color=DEVICE, label="device")
    ticks = places[:: math.ceil(len(places) / 12) or 1]
    axes.set_xticks(ticks, [found.places[n][-40:] for n in ticks], rotation=25, ha="right", size=7)
    axes.set(title="Gradient error by layer", ylabel="relative to float64", yscale="log")
    return to_picture(figure, "Gradient error by layer")


def plot_images(images: torch.Tensor, captions: Sequence[object]) -> Picture:
    """Show the first few images of a batch, stretched to the visible range."""
    images = images[:8].float()
    images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-6)
    figure = new_figure(1.6)
    for n, axes in enumerate(figure.subplots(1, 8)):
        axes.set_axis_off()
        if n < len(images):
            axes.imshow(images[n].expand(3, -1, -1).permute(1, 2, 0).numpy())
            axes.set_title(textwrap.fill(str(captions[n])[:48], 16), size=8, parse_math=False)
    return to_picture(figure, "Images of the first batch")


def visible(errors: Sequence[float]) -> list[float]:
    """Return errors that a log axis can show, which has neither zero nor NaN."""
    return [max(error, 1e-10) if math.isfinite(error) else 1e3 for error in errors]
