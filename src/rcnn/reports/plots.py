"""Layout of line plots, which a template draws as SVG. Rendering them with matplotlib would take seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 300, 170  # of the axes, in SVG units
MAX_POINTS_PER_LINE = 200
COLOURS = ("#2563c9", "#d9640b", "#18865b", "#b3338c", "#6b5bd2", "#8a6d00", "#0e8ca6", "#5b6472")
Points = Sequence[tuple[float, float]] | np.ndarray


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: list[list[float]]  # (x, y) in SVG units, where y increases downwards


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]  # (position in SVG units, label)
    y_ticks: list[tuple[float, str]]
    marker_x: float | None  # position of a vertical line, in SVG units


def build_line_plot(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    axis_limit: float | None = None,
    marker_x: float | None = None,
) -> Plot:
    """`series` maps names to non-negative (x, y) points. Both axes end at `axis_limit`, or else fit the data."""
    arrays = {name: np.asarray(points, float) for name, points in series.items() if len(points)}
    if arrays and axis_limit is None:
        x_max, y_max = np.concatenate(list(arrays.values())).max(axis=0)
    else:
        x_max = y_max = axis_limit or 1.0
    x_values, y_values = _compute_tick_values(x_max), _compute_tick_values(y_max)
    x_scale, y_scale = WIDTH / x_values[-1], HEIGHT / y_values[-1]
    lines = []
    for index, (name, points) in enumerate(arrays.items()):
        point_indices = np.unique(np.linspace(0, len(points) - 1, MAX_POINTS_PER_LINE).round().astype(int))
        svg_points = points[point_indices] * [x_scale, -y_scale] + [0, HEIGHT]
        lines.append(Line(name, COLOURS[index % len(COLOURS)], svg_points.round(1).tolist()))
    x_ticks = [(round(value * x_scale, 1), f"{value:g}") for value in x_values]
    y_ticks = [(round(HEIGHT - value * y_scale, 1), f"{value:g}") for value in y_values]
    return Plot(title, x_label, lines, x_ticks, y_ticks, None if marker_x is None else marker_x * x_scale)


def _compute_tick_values(maximum: float) -> list[float]:
    """Return round values from 0 to at least `maximum`."""
    from matplotlib.ticker import MaxNLocator

    return np.asarray(MaxNLocator(nbins=5, steps=[1, 2, 5, 10]).tick_values(0, maximum or 1.0)).tolist()
