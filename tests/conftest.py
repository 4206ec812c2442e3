"""Fixtures that run one test over every implementation.

There are three suites, which share no test. Plain `pytest` runs the quick one. `--extended` runs
the tests that are marked so and the fixtures' slow variants, and `--ray` their Ray variants and
`backends/ray`. On Windows, plain `pytest` runs `backends/windows` too, and leaves out `posix`.

A batch's logic is the same on every backend. So slow variants, Ray and Windows get the tests of
proxies and backends, and of the tests of batches only those that are marked `contract`.
"""

import contextlib
import gc
import os
import re
import sys
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

import remoteobj
from tests.support.environments import environment
from tests.support.processes import descendants, eventually
from tests.support.scripts import run_with_modules

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Batches fork their workers from the test where they can, which saves starting an interpreter.
FORKED = "fork", "each", "two", "caller"
VARIANTS = {
    "quick": {
        "backend": ["fresh", "fork"],
        "make_proxy": ["local", "fresh"],
        "make_batch": ["sync", "each", "two", "caller"],
        "make_async": ["each", "two"],
        "python": ["numpy1"],
    },
    "extended": {
        "backend": ["portable"],
        "make_batch": ["fresh"],
        "make_async": ["fresh", "portable"],
        "python": ["old-gym", "newest"],
    },
    "ray": {name: ["ray"] for name in ("backend", "make_proxy", "make_batch", "make_async")},
}
IS_WINDOWS = sys.platform == "win32"
if IS_WINDOWS:
    FORKED = ("fork",)
    VARIANTS["quick"] = {name: ["fresh"] for name in VARIANTS["quick"]}


def pytest_addoption(parser):
    for flag, suite in ("--extended", "extended"), ("--ray", "ray"):
        parser.addoption(flag, action="store_const", dest="suite", const=suite, default="quick")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "extended: needs more libraries or time than `make test` has"
    )
    config.addinivalue_line("markers", "not_on_ray(reason): a guarantee that Ray cannot give")
    config.addinivalue_line("markers", "not_forked(reason): needs workers that start afresh")
    config.addinivalue_line("markers", "contract: a test of batches that every backend must pass")
    config.addinivalue_line("markers", "soak: a very large case, which only `make soak` runs")
    config.addinivalue_line("markers", "posix: does not apply on Windows, or is too slow in Wine")
    if config.option.suite == "ray":
        require_hermetic()


def pytest_collect_file(file_path):
    if file_path.parent.name == "ray":  # A file that is named is collected without --ray too.
        require_hermetic()


def require_hermetic():
    if "REMOTEOBJ_HERMETIC" not in os.environ:
        raise pytest.UsageError("run the Ray tests through tools/hermetic.py")


def pytest_ignore_collect(collection_path, config):
    """Other suites' modules may not even be importable here."""
    if collection_path.is_dir():
        wanted = {
            "windows": IS_WINDOWS,
            "posix": not IS_WINDOWS,
            "ray": config.option.suite == "ray",
        }
        return not wanted.get(collection_path.name, True) or None
    if collection_path.suffix == ".py" and config.option.suite != "extended":
        text = collection_path.read_text("utf-8")
        return bool(re.search(r"^pytestmark = [\[\s]*pytest.mark.extended", text, re.M)) or None
    return None


def pytest_generate_tests(metafunc):
    for name, variants in VARIANTS[metafunc.config.option.suite].items():
        if metafunc.definition.get_closest_marker("not_forked"):
            variants = [each for each in variants if each not in FORKED]
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, variants, indirect=True)


def pytest_collection_modifyitems(config, items):
    suite = config.option.suite

    def belongs(item):
        if item.get_closest_marker("soak"):
            return "REMOTEOBJ_SOAK" in os.environ
        if item.get_closest_marker("extended"):
            return suite == "extended"
        if (suite == "quick" and not IS_WINDOWS) or item.path.parent.name in ("ray", "windows"):
            return True
        has_batch = not {"make_batch", "make_async"}.isdisjoint(item.fixturenames)
        is_logic = has_batch or item.path.parent.name in ("batch", "envs", "step")
        if is_logic and not any(map(item.get_closest_marker, ["contract", "not_forked"])):
            return False
        if IS_WINDOWS:
            return not item.get_closest_marker("posix")
        if suite == "ray" and item.get_closest_marker("not_on_ray"):
            return False
        return VARIANTS[suite].keys() & item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture(autouse=True)
def nothing_left_running(request):
    """Every test also checks that its processes end."""
    before = descendants()
    yield
    if request.config.option.suite != "ray" and descendants() - before:
        gc.collect()
        assert eventually(lambda: not descendants() - before)


def _backend(name, monkeypatch, **options):
    if name == "ray":
        return remoteobj.RayBackend(**options)
    if name == "portable":
        monkeypatch.setenv("_REMOTEOBJ_PORTABLE", "1")
    return remoteobj.ProcessBackend(start="fork" if name in FORKED else "fresh", **options)


@pytest.fixture
def backend(request, monkeypatch):
    """Makes a backend."""
    return lambda **options: _backend(request.param, monkeypatch, **options)


@pytest.fixture
def python(request):
    """The folder of another environment."""
    return environment(request.param)


@pytest.fixture
def run(tmp_path):
    return partial(run_with_modules, tmp_path)


@pytest.fixture
def may_fork(request):
    """A fork of Ray's driver can leave the driver's own connections stuck."""
    return request.config.option.suite != "ray"


@pytest.fixture
def closing():
    """Registers something to be closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def make_proxy(request, monkeypatch, closing):
    name = getattr(request, "param", "fresh")  # The extended suite has no variants of its own.

    def make(factory):
        if name == "local":
            return closing(remoteobj.LocalProxy(factory))
        return closing(remoteobj.ChildProxy(factory, backend=_backend(name, monkeypatch)))

    return make


def _batch_maker(name, monkeypatch, closing):
    def make(env_fns, *args, **options):
        if name == "sync":
            return closing(remoteobj.SyncBatch(env_fns, *args, **options))
        options.setdefault("workers", {"each": None, "caller": 1}.get(name, 2))
        options.setdefault("use_caller", name == "caller")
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
