"""The Python snippets of a page, as one script."""

import re
import textwrap

from tests.support.processes import ROOT

README = ROOT / "README.rst"
_RST_BLOCK = re.compile(r"code-block:: python\n\n((?: {4}.*\n|\n)+)")
_MARKDOWN_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


def snippets(page):
    pattern = _RST_BLOCK if page.suffix == ".rst" else _MARKDOWN_BLOCK
    return [textwrap.dedent(block) for block in pattern.findall(page.read_text())]
