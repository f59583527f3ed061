"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    """(language, file, text). A block is a file if a comment at its top gives its name."""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        named = re.match(r"(?:#!.*\n)?# (\S+\.\w+)\n", text)
        yield language, named and named[1], text
