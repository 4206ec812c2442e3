"""Fixtures that run one test over every implementation.

`pytest --ray` runs the tests that use them on Ray instead, along with `tests/on_ray`.
"""

import contextlib
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import remoteobj
from tests.support.processes import descendants, eventually

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# For each fixture: its variants on this machine, and on Ray.
VARIANTS = {
    "backend": (["fresh", "fork", "portable"], ["ray"]),
    "make_proxy": (["local", "fresh"], ["ray"]),
    "make_batch": (["sync", "each", "two"], ["ray"]),
    "make_async": (["each", "two", "portable"], ["ray"]),
}


def pytest_addoption(parser):
    parser.addoption("--ray", action="store_true", help="test the Ray backend")


def pytest_configure(config):
    config.addinivalue_line("markers", "not_on_ray(reason): a guarantee that Ray cannot give")
    if config.getoption("--ray") and "REMOTEOBJ_HERMETIC" not in os.environ:
        raise pytest.UsageError("run the Ray tests through tools/hermetic.py")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "on_ray" and not config.getoption("--ray") else None


def pytest_generate_tests(metafunc):
    for name, variants in VARIANTS.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, variants[metafunc.config.getoption("--ray")], indirect=True)


def pytest_collection_modifyitems(config, items):
    def runs_on_ray(item):
        shared = VARIANTS.keys() & item.fixturenames or "on_ray" in item.path.parts
        return shared and not item.get_closest_marker("not_on_ray")

    if config.getoption("--ray"):
        config.hook.pytest_deselected(items=[item for item in items if not runs_on_ray(item)])
        items[:] = filter(runs_on_ray, items)


@pytest.fixture(autouse=True)
def nothing_left_running(request):
    """Every test also checks that its processes end."""
    before = descendants()
    yield
    if not request.config.getoption("--ray") and descendants() - before:
        gc.collect()
        assert eventually(lambda: not descendants() - before)


def _backend(name, monkeypatch, **options):
    if name == "ray":
        return remoteobj.RayBackend(**options)
    if name == "portable":
        monkeypatch.setenv("_REMOTEOBJ_PORTABLE", "1")
    return remoteobj.ProcessBackend(start="fork" if name == "fork" else "fresh", **options)


@pytest.fixture
def backend(request, monkeypatch):
    """Makes a backend."""
    return lambda **options: _backend(request.param, monkeypatch, **options)


@pytest.fixture
def closing():
    """Registers something to be closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def make_proxy(request, monkeypatch, closing):
    def make(factory):
        if request.param == "local":
            return closing(remoteobj.LocalProxy(factory))
        return closing(remoteobj.ChildProxy(factory, backend=_backend(request.param, monkeypatch)))

    return make


def _batch_maker(name, monkeypatch, closing):
    def make(env_fns, *args, **options):
        if name == "sync":
            return closing(remoteobj.SyncBatch(env_fns, *args, **options))
        options.setdefault("workers", None if name == "each" else 2)
        options.setdefault("backend", _backend(name, monkeypatch))
        return closing(remoteobj.AsyncBatch(env_fns, *args, **options))

    return make


@pytest.fixture
def make_batch(request, monkeypatch, closing):
    return _batch_maker(request.param, monkeypatch, closing)


@pytest.fixture
def make_async(request, monkeypatch, closing):
    """Like `make_batch`, for what only workers can do."""
    return _batch_maker(request.param, monkeypatch, closing)


@pytest.fixture(scope="session")
def games():
    """Three small TextWorld games."""
    from examples.games import make_games

    return make_games()[:3]
