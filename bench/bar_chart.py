"""Draws grouped horizontal bars as SVG, in colours that read on light and dark pages."""

from collections.abc import Mapping
from html import escape

WIDTH, ROW, BAR, BARS_START, BARS_WIDTH = 640, 18, 12, 180, 405
TEXT, OTHERS, HIGHLIGHT = "#767d86", "#8c959f", "#e0621a"


def bar_chart(title: str, groups: Mapping[str, Mapping[str, float]], highlight: str) -> str:
    """Returns one group under another, each with its shortest bar first, all on one scale."""
    scale = BARS_WIDTH / max(max(bars.values()) for bars in groups.values())
    parts = [f'<text y="14">{escape(title)}</text>']
    y = 14
    for heading, bars in groups.items():
        y += ROW + 10
        parts.append(f'<text y="{y}" font-size="14" font-weight="bold">{escape(heading)}</text>')
        for name, value in sorted(bars.items(), key=lambda bar: bar[1]):
            y += ROW
            length = max(value * scale, 1)
            ours = name == highlight
            style = f' fill="{HIGHLIGHT}" font-weight="bold"' if ours else ""
            parts.append(
                f'<g transform="translate({BARS_START} {y})"{style}>'
                f'<text x="-8" text-anchor="end">{escape(name)}</text>'
                f'<rect y="{2 - BAR}" width="{length:.1f}" height="{BAR}" rx="1"'
                f' fill="{HIGHLIGHT if ours else OTHERS}"/>'
                f'<text x="{length + 6:.1f}">{value:,.0f}</text></g>'
            )
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 8}"'
        f' role="img" font-family="sans-serif" font-size="12" fill="{TEXT}">'
    )
    return "\n".join([opening, f"<title>{escape(title)}</title>", *parts, "</svg>\n"])
