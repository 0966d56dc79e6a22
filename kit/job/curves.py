"""A measurement by step, in a fixed number of points however long the job runs."""

from __future__ import annotations

import math
from html import escape

from kit.results import Curve

_POINTS = 200
_WIDTH, _HEIGHT, _LEFT, _BELOW, _EDGE = 340, 150, 52, 20, 8


class CurveKeeper:
    """Keep the mean or the peak of each stretch of steps. The stretches double as needed."""

    def __init__(self, name: str, keeps_peak: bool = False, limit: float | None = None) -> None:
        self._name, self._keeps_peak, self._limit = name, keeps_peak, limit
        self._width = 1
        self._stretches: dict[int, tuple[int, int, float]] = {}  # last step, count, and value

    def add(self, step: int, value: float) -> None:
        self._join(step, 1, value)
        if len(self._stretches) > _POINTS:
            finer, self._stretches, self._width = self._stretches, {}, 2 * self._width
            for stretch in finer.values():
                self._join(*stretch)

    def curve(self) -> Curve:
        points = sorted(self._stretches.values())
        values = [float(f"{value:.5g}") if math.isfinite(value) else None for *_, value in points]
        return Curve(self._name, [step for step, *_ in points], values, self._limit)

    def _join(self, step: int, count: int, value: float) -> None:
        key = (step - 1) // self._width
        if key in self._stretches:
            last, known, earlier = self._stretches[key]
            mean = (earlier * known + value * count) / (known + count)
            is_peak = self._keeps_peak and math.isfinite(mean)
            step, count = max(step, last), count + known
            value = max(earlier, value) if is_peak else mean
        self._stretches[key] = step, count, value


def as_svg(curve: Curve) -> str:
    """Draw it in the page's own colour. Red marks what is not finite, or over the limit."""
    known = [value for value in (*curve.values, curve.limit) if value is not None]
    low, high = min([*known, 0] if curve.limit else known or [0]), max(known, default=1)
    last, bottom = max(curve.steps, default=1), _HEIGHT - _BELOW

    def x(step: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _EDGE) * step / last, 1)

    def y(value: float) -> float:
        return round(bottom - (bottom - _EDGE) * (value - low) / (high - low or 1), 1)

    def text(at: float, down: float, words: str, anchor: str = "end") -> str:
        return f'<text x="{at}" y="{down}" text-anchor="{anchor}">{words}</text>'

    points = list(zip(curve.steps, curve.values, strict=False))
    places = [f"{x(step)},{y(value)}" for step, value in points if value is not None]
    line = " ".join(places[:1] + places)  # a line of no length is a dot, and one point is nothing
    marks = [
        f'<circle cx="{x(step)}" cy="{y(high if value is None else value)}" '
        'r="2.5" fill="#e03e3e"/>'
        for step, value in points
        if value is None or (curve.limit is not None and value > curve.limit)
    ]
    axes = f"M{_LEFT},{_EDGE}V{bottom}H{x(last)}"
    limit = f"M{_LEFT},{y(curve.limit)}H{x(last)}" if curve.limit is not None else ""
    name = escape(curve.name)
    return (
        f'<figure style="display:inline-block;margin:8px 12px 0 0;width:{_WIDTH}px;max-width:100%">'
        f'<figcaption>{name}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{name} by step" fill="currentColor" font-size="11">'
        f'<g fill="none" stroke="currentColor"><path d="{axes}" opacity=".4"/>'
        f'<path d="{limit}" stroke-dasharray="4"/><polyline points="{line}" stroke="#3b7ddd" '
        f'stroke-width="{2 if places[1:] else 6}" stroke-linecap="round" stroke-linejoin="round"/>'
        f"</g>{''.join(marks)}"
        f"{text(_LEFT - 4, _EDGE + 4, f'{high:.3g}')}{text(_LEFT - 4, bottom, f'{low:.3g}')}"
        f"{text(x(last), _HEIGHT - 4, f'step {last:,}')}</svg></figure>"
    )
