"""`make picture`: what `headroom explain` prints on the demo's disks, as SVG. It runs inside the lab."""

import contextlib
import io
import os
from html import escape

from rich.console import Console
from rich.text import Text

from tests.lab import demo
from tests.lab.rig import Rig
from tests.pools import GIB

COLUMN, LINE, MARGIN = 8, 18, 16
COLOURS = {None: "#d8dee9", 2: "#8fd19e", 3: "#ebcb8b", 4: "#6ca6ff", 5: "#c792ea", 6: "#88c0d0"}


def draw(output):
    lines, parts = [Text.from_ansi(line.rstrip()) for line in output.strip().splitlines()], []
    for row, line in enumerate(lines):
        column = 0
        for words, style, _ in line.render(Console()):
            if words.strip():
                colour = COLOURS[style.color.number if style and style.color else None]
                look = f'textLength="{len(words) * COLUMN}" fill="{colour}"'
                look += ' font-weight="bold"' * bool(style and style.bold)
                look += ' opacity=".6"' * bool(style and style.dim)
                place = f'x="{MARGIN + column * COLUMN}" y="{MARGIN + row * LINE + 12}"'
                parts.append(f"<text {place} {look}>{escape(words)}</text>")
            column += len(words)
    width, height = 2 * MARGIN + COLUMN * max(map(len, lines)), 2 * MARGIN + LINE * len(lines)
    frame = f'width="{width}" viewBox="0 0 {width} {height}"'
    frame += ' font-family="monospace" font-size="13.3" xml:space="preserve"'
    ground = f'<rect width="{width}" height="{height}" rx="8" fill="#1f2430"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', ground, *parts, "</svg>"])


def main():
    os.environ |= {"FORCE_COLOR": "1", "TERM": "xterm"}
    with Rig() as rig, contextlib.redirect_stdout(io.StringIO()) as output:
        _, driver = demo.serve(rig)
        driver.create("demo", 4 * GIB)
        demo.headroom(driver, "explain safe --add-disk 100Gi")
    print(draw(output.getvalue()))


if __name__ == "__main__":
    main()
