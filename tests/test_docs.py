import doctest
import re

import docutils.core
import pytest

from remoteobj._pool import pool
from remoteobj._proxy import future, interface, loans, proxies
from remoteobj._wire import named
from tests.support.docs import PAGES, README, is_extended, run_snippets, snippets
from tests.support.environments import environment
from tests.support.processes import ROOT

RUNNABLE = [page for page in (README, *PAGES) if snippets(page) and page.name != "ray.md"]


@pytest.mark.timeout(180)
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_snippets_run(page, games, tmp_path):
    (tmp_path / "games").symlink_to(games[0].parent)
    run_snippets(tmp_path, [block for block in snippets(page) if not is_extended(block)])


@pytest.mark.parametrize("module", [future, interface, proxies, pool, loans, named])
def test_docstring_examples_run(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_the_readme_renders_and_its_links_lead_somewhere():
    html = docutils.core.publish_string(
        README.read_text(), writer="html", settings_overrides={"halt_level": 2}
    ).decode()
    links = re.findall(r'(?:href|src)="(docs/[^"#]+)', html)
    assert links and all((ROOT / link).exists() for link in links)


def test_the_index_lists_every_page():
    listed = re.findall(r"\((.*?\.md)\)", (ROOT / "docs" / "index.md").read_text())
    assert {"index.md", *listed} == {page.name for page in PAGES}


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
