import pytest

from rcnn.reports.plots import HEIGHT, WIDTH, build_line_plot


@pytest.mark.parametrize("maximum", [0, 0.003, 1, 57, 12_345])
def test_lines_stay_within_their_axes(maximum):
    plot = build_line_plot("", "", {"a": [(0, maximum), (maximum, 0)]})
    assert all(0 <= x <= WIDTH and 0 <= y <= HEIGHT for x, y in plot.lines[0].points)
    assert plot.y_ticks[0] == (HEIGHT, "0")
    assert maximum <= float(plot.y_ticks[-1][1]) <= (1.7 * maximum or 1)
