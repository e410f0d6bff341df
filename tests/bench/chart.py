"""The benchmark's medians as bars, in SVG: a column for each call, and a row for each number of volumes."""

from html import escape

COLOURS = ("#1a7f5a", "#8d99a6", "#c3cad1")
COLUMN, BAR, LEFT, TOP = 250, 16, 110, 64


def draw(medians, names, calls):
    """`medians` has milliseconds by (volumes, name, call)."""
    sizes = sorted({volumes for volumes, _, _ in medians})
    row = BAR * (len(names) + 1)
    width, height = LEFT + COLUMN * len(calls), TOP + row * len(sizes)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']

    def text(x, y, words, weight="normal"):
        parts.append(f'<text x="{x:.0f}" y="{y}" font-weight="{weight}">{escape(words)}</text>')

    def bar(x, y, length, colour):
        parts.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 3}" fill="{colour}"/>')

    for index, (name, colour) in enumerate(zip(names, COLOURS, strict=True)):
        bar(LEFT + index * COLUMN, 10, BAR - 3, colour)
        text(LEFT + index * COLUMN + 20, 21, name)
    for line, volumes in enumerate(sizes):
        text(10, TOP + line * row + 27, f"{volumes:,} volumes")
    for column, call in enumerate(calls):
        x = LEFT + column * COLUMN
        text(x, TOP - 10, f"{call}, median ms", "bold")
        longest = max(medians[volumes, name, call] for volumes in sizes for name in names)
        for line, volumes in enumerate(sizes):
            for index, (name, colour) in enumerate(zip(names, COLOURS, strict=True)):
                value, y = medians[volumes, name, call], TOP + line * row + index * BAR
                length = max(1, value / longest * (COLUMN - 60))
                bar(x, y, length, colour)
                text(x + length + 5, y + 11, f"{value:.1f}" if value < 10 else f"{value:.0f}")
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
