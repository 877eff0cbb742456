"""The speed-ups as an SVG chart: a bar for each workload, either side of the fastest peer."""

from __future__ import annotations

import math
from html import escape

from harness import report
from harness.results import Record

WIDTH, LEFT, RIGHT, TOP, ROW = 720, 190, 660, 70, 28
FASTER, SLOWER, INK, RULE = "#1f6feb", "#d1711f", "#24292f", "#d0d7de"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def svg(record: Record) -> str:
    """The scale is logarithmic, so that half the speed is as long a bar as twice the speed."""
    ratios = report.speed_ups(record)
    ratios["geometric mean"] = report.overall(ratios)
    powers = [math.log2(ratio) for ratio in ratios.values() if ratio]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    bottom = TOP + ROW * len(ratios)

    def x_of(power: float) -> float:
        return LEFT + (RIGHT - LEFT) * (power - low) / (high - low)

    title = f"Speed-up of a training step over the fastest peer, on the {record.device.upper()}"
    parts = [
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 26, title, 'font-size="16" font-weight="bold"'),
        _text(16, 46, record.hardware, 'font-size="10"'),
    ]
    for power in range(low, high + 1):
        x = x_of(power)
        parts.append(f'<path d="M{x:.1f} {TOP}V{bottom}" stroke="{RULE if power else INK}"/>')
        parts.append(_text(x, bottom + 18, f"{2**power:g}x", 'text-anchor="middle"'))
    for row, (name, ratio) in enumerate(ratios.items()):
        y = TOP + ROW * row + 18
        parts.append(_text(16, y, name, "" if name in record.sizes else 'font-weight="bold"'))
        if ratio is None:
            parts.append(_text(x_of(0) + 6, y, "no figure"))
            continue
        end, wins = x_of(math.log2(ratio)), ratio >= 1
        bar = f"M{x_of(0):.1f} {y - 4}H{end:.1f}"
        parts.append(f'<path d="{bar}" stroke="{FASTER if wins else SLOWER}" stroke-width="18"/>')
        offset, anchor = (6, "start") if wins else (-6, "end")
        parts.append(_text(end + offset, y, f"{ratio:.2f}x", f'text-anchor="{anchor}"'))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 32}" '
        f'width="{WIDTH}" role="img" font-family="sans-serif" font-size="13" fill="{INK}">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
