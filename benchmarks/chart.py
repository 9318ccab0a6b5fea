"""Draws the README's chart from the table in docs/benchmarks.md.

python benchmarks/chart.py
"""

from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LABELS = {
    "llama-40m": "Llama, 40M",
    "smollm2": "SmolLM2-135M",
    "bert": "BERT, 6 layers",
    "fine_tuning.py": "Fine-tuning on chats",
}
BAR_LEFT, MAX_BAR_WIDTH, ROW_HEIGHT = 330, 400, 24  # pixels


def read_speedups():
    """Yields (label, peer, speedup) for the first workload of each benchmark in LABELS, labelling its first row."""
    is_selected = False
    for line in (DOCS / "benchmarks.md").read_text().splitlines():
        cells = [cell.strip(" `") for cell in line.split("|")[1:-1]]
        if len(cells) == 7:
            name, workload, _, _, peer, speed, _ = cells
            is_selected = name in LABELS or (is_selected and not name and not workload)
            if is_selected and "allocator" not in peer:
                yield LABELS.get(name, ""), peer, float(speed.removesuffix("x"))


def format_text_element(x, y, content, style=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


UNIT_WIDTH = round(MAX_BAR_WIDTH / max(ratio for *_, ratio in read_speedups()))
elements, y = (
    [format_text_element(12, 24, "Training speed as a multiple of each peer's, on 2 CPU cores", 'font-weight="bold"')],
    26,
)
for label, peer, ratio in read_speedups():
    y += ROW_HEIGHT + 10 * bool(label)
    elements += [
        format_text_element(12, y, label, 'font-weight="bold"'),
        format_text_element(BAR_LEFT - 8, y, peer, 'text-anchor="end"'),
    ]
    elements += [f'<rect x="{BAR_LEFT}" y="{y - 14}" width="{ratio * UNIT_WIDTH:.0f}" height="18" fill="#2f6fb0"/>']
    elements += [format_text_element(BAR_LEFT + ratio * UNIT_WIDTH + 6, y, f"{ratio:.1f}x")]
elements += [f'<path d="M{BAR_LEFT + UNIT_WIDTH} 38V{y + 12}" stroke="#222" stroke-dasharray="3"/>']
elements += [format_text_element(BAR_LEFT + UNIT_WIDTH, y + 26, "the peer", 'text-anchor="middle"')]
size_attributes = f'width="780" height="{y + 38}"'
svg_tag = (
    f'<svg xmlns="http://www.w3.org/2000/svg" {size_attributes} font-family="sans-serif" font-size="13" fill="#222">'
)
(DOCS / "images/speed.svg").write_text(
    "\n".join([svg_tag, f'<rect {size_attributes} fill="white"/>', *elements, "</svg>\n"])
)
