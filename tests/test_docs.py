import doctest
import re

import docutils.core
import pytest

from remoteobj._proxy import interface, pool, proxies
from remoteobj._wire import named
from remoteobj._workers import loans
from tests.support.docs import PAGES, README, is_extended, run_snippets, snippets
from tests.support.environments import environment
from tests.support.processes import ROOT

RUNNABLE = [page for page in (README, *PAGES) if snippets(page) and page.name != "ray.md"]


@pytest.mark.timeout(180)
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_snippets_run(page, games, tmp_path):
    (tmp_path / "games").symlink_to(games[0].parent)
    run_snippets(tmp_path, [block for block in snippets(page) if not is_extended(block)])


@pytest.mark.parametrize("module", [interface, proxies, pool, loans, named])
def test_docstring_examples_run(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_the_readme_renders_and_lists_every_page():
    html = docutils.core.publish_string(
        README.read_text(), writer="html", settings_overrides={"halt_level": 2}
    ).decode()
    assert {ROOT / link for link in re.findall(r'href="(docs/[^"#]+)', html)} == set(PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w.-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.extended
@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    "page",
    [page for page in (README, *PAGES) if any(map(is_extended, snippets(page)))],
    ids=lambda page: page.name,
)
def test_snippets_that_need_more_libraries_run(page, tmp_path):
    (tmp_path / "envs").symlink_to(environment("old-gym").parent)
    run_snippets(tmp_path, filter(is_extended, snippets(page)))
