"""The Python snippets of a page, as one script."""

import re
import textwrap

from tests.support.processes import ROOT, finish, start_script

README = ROOT / "README.rst"
PAGES = sorted((ROOT / "docs").glob("*.md"))
_RST_BLOCK = re.compile(r"code-block:: python\n\n((?: {4}.*\n|\n)+)")
_MARKDOWN_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


def snippets(page):
    pattern = _RST_BLOCK if page.suffix == ".rst" else _MARKDOWN_BLOCK
    return [textwrap.dedent(block) for block in pattern.findall(page.read_text())]


def is_extended(snippet):
    """Whether it needs a library that only the extended suite has."""
    names = "compat.sb3", "textarena", "by_name", "textworld_express", "scienceworld"
    return any(name in snippet for name in names)


def run_snippets(folder, blocks):
    script = "\n".join([*blocks, "print('finished')"])
    assert finish(start_script(folder, script), 170)[0].endswith("finished\n")
