"""Draws the benchmarks' ratios as bars.

Each file is what a benchmark wrote with --json, or like it: {"ratios": {"Generation": {"vLLM": 1.0}}}.
"""

import argparse
import json
import math
from html import escape
from pathlib import Path

from peer_env import ROOT

WIDTH, LEFT, RIGHT, LINE = 760, 420, 690, 26
# It has its own background, since an image can't know the page's.
PAPER, INK, FAINT, AHEAD, BEHIND = "#f6f8fa", "#1f2328", "#59636e", "#0969da", "#bc4c00"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(ratios: dict[str, dict[str, float]]) -> str:
    """Bars start at 1 on a logarithmic scale, so that a ratio of 50 leaves one of 1.2 visible, and a loss shows."""
    values = [1, 2, *(ratio for peers in ratios.values() for ratio in peers.values())]
    low, high = min(values), max(values)

    def place(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(ratio / low) / math.log(high / low)

    parts, y = [text(20, 30, "How many times better realsys is", 'font-size="16" font-weight="bold"')], 40
    for subject, peers in ratios.items():
        y += LINE // 2
        parts.append(text(20, y + 17, subject, 'font-weight="bold"'))
        for peer, ratio in peers.items():
            (start, end), fill = sorted((place(1), place(ratio))), AHEAD if ratio >= 1 else BEHIND
            parts.append(text(190, y + 17, peer))
            parts.append(f'<rect x="{start:.1f}" y="{y + 3}" width="{end - start:.1f}" height="18" fill="{fill}"/>')
            parts.append(text(end + 6, y + 17, f"{ratio:.3g}x", 'font-weight="bold"'))
            y += LINE
    parts.append(f'<path d="M{place(1):.1f} 46V{y + 6}" stroke="{FAINT}"/>')
    parts.append(text(place(1) - 6, y + 22, "1x: equal. The scale is logarithmic.", f'font-size="12" fill="{FAINT}"'))
    size = f'width="{WIDTH}" height="{y + 38}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y + 38}" fill="{INK}"'
    head += ' font-family="Helvetica, Arial, sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} rx="8" fill="{PAPER}"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/performance.svg")
    args, ratios = parser.parse_args(), {}
    for file in args.files:
        for subject, peers in json.loads(file.read_text())["ratios"].items():
            ratios[subject] = ratios.get(subject, {}) | peers
    args.out.write_text(draw(ratios))


if __name__ == "__main__":
    main()
