"""The examples on the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    text = "".join(page.read_text() for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def block(words):
    """The one example that has these words."""
    (found,) = (each for each in blocks(r"\w+") if words in each)
    return found


def command(start, having="", lacking=None):
    """The indented command that starts so, with its continuation lines. It is the same wherever it stands."""
    pattern = rf"^    ({start}(?:.*\\\n)*.*)"
    commands = {each for page in PAGES for each in re.findall(pattern, page.read_text(), re.MULTILINE)}
    (found,) = (each for each in commands if having in each and not (lacking and lacking in each))
    return found
