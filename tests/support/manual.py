"""Read the manual's pages."""

import re

from tests.support.scripts import REPOSITORY

README = REPOSITORY / "README.md"
GUIDES = sorted((REPOSITORY / "docs/guides").glob("*.md"))
RECIPES = REPOSITORY / "docs/recipes.md"
REFERENCE = sorted(set((REPOSITORY / "docs").glob("*.md")) - {RECIPES})


def written_blocks(page):
    """The language and the text of each block of code, without those that are copied in from examples/."""
    text = re.sub(r"<!-- script .*?<!-- end -->", "", page.read_text("utf-8"), flags=re.DOTALL)
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in written_blocks(page) if language in languages]
