import pytest

from tests.support.docs import PAGES, README, is_extended, run_snippets, snippets
from tests.support.environments import environment


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    "page",
    [page for page in (README, *PAGES) if any(map(is_extended, snippets(page)))],
    ids=lambda page: page.name,
)
def test_snippets_that_need_more_libraries_run(page, tmp_path):
    (tmp_path / "envs").symlink_to(environment("old-gym").parent)
    run_snippets(tmp_path, filter(is_extended, snippets(page)))
