"""Chooses the tests of a run, and has the fixtures that run one test over every implementation.

There are three suites, which share no test:

- Plain `pytest` runs the quick suite. On Windows, that includes `backends/windows`.
- `--extended` runs the tests that are marked `extended`, and the fixtures' slow variants.
- `--ray` runs `backends/ray`, and the fixtures' Ray variants.

Each suite leaves out repetition unless `--full` is given, as `make release-check` does:

- A batch has a worker for each env, unless the test is marked `shared_workers`. The property test
  in `batch/test_layouts_agree.py` checks that the other layouts give the same results.
- A test that is marked `matrix` runs only its first case, and one marked `release` does not run.
- Property tests try fewer examples.
- Of the quick suite's tests, the slow variants, Ray and Windows repeat only those marked `smoke`.

A batch's logic is the same on every backend. So even with `--full`, the slow variants, Ray and
Windows get only those tests of batches that are marked `contract` or `not_forked`.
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

MARKERS = [
    "contract: a test of batches that every backend must pass",
    "extended: needs more libraries or time than `make test` has",
    "matrix: has slow cases, of which only the first runs without --full",
    "not_forked(reason): needs workers that start afresh",
    "not_on_ray(reason): a guarantee that Ray cannot give",
    "posix: does not apply on Windows, or is too slow in Wine",
    "release: a slow test, which runs only with --full",
    "shared_workers: it matters here whether envs share a worker, or run in the caller",
    "smoke: one of a feature's few tests that every backend and system runs without --full",
    "soak: a very large case, which only `make soak` runs",
]

# The variants of each fixture, in each suite. The layouts of a batch are "sync" (no worker), "each"
# (a worker for each env), "two" (two workers) and "caller" (one worker, helped by the caller).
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
SHARED_LAYOUTS = "two", "caller"
# Batches fork their workers from the test where they can, which saves starting an interpreter.
FORKED = "fork", "each", "two", "caller"

IS_WINDOWS = sys.platform == "win32"
if IS_WINDOWS:
    FORKED = ("fork",)
    VARIANTS["quick"] = {name: ["fresh"] for name in VARIANTS["quick"]}


def pytest_addoption(parser):
    suite = {"action": "store_const", "dest": "suite", "default": "quick"}
    parser.addoption("--extended", const="extended", help="run the extended suite", **suite)
    parser.addoption("--ray", const="ray", help="run the Ray suite", **suite)
    parser.addoption("--full", action="store_true", help="leave out no case of the suite")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    settings.register_profile(
        "seeded",
        max_examples=100 if config.option.full else 30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
    if config.option.suite == "ray":
        require_hermetic()


def pytest_collect_file(file_path):
    if file_path.parent.name == "ray":  # A file that is named is collected without --ray too.
        require_hermetic()


def require_hermetic():
    if "REMOTEOBJ_HERMETIC" not in os.environ:
        raise pytest.UsageError("run the Ray tests through tools/hermetic.py")


def pytest_ignore_collect(collection_path, config):
    """Skip other suites' modules, which may not even be importable here."""
    if is_for_another_suite(collection_path, config.option.suite):
        return True
    return None  # False would overrule --ignore.


def is_for_another_suite(path, suite):
    if path.name == "windows":
        return not IS_WINDOWS
    if path.name in ("posix", "copying"):
        return IS_WINDOWS
    if path.name == "ray":
        return suite != "ray"
    if path.suffix == ".py" and suite != "extended":
        source = path.read_text("utf-8")
        return bool(re.search(r"^pytestmark = [\[\s]*pytest.mark.extended", source, re.M))
    return False


def pytest_generate_tests(metafunc):
    options = metafunc.config.option
    left_out = set()
    if is_marked(metafunc.definition, "not_forked"):
        left_out.update(FORKED)
    if not options.full and not is_marked(metafunc.definition, "shared_workers"):
        left_out.update(SHARED_LAYOUTS)

    for fixture, variants in VARIANTS[options.suite].items():
        if fixture in metafunc.fixturenames:
            wanted = [variant for variant in variants if variant not in left_out]
            metafunc.parametrize(fixture, wanted, indirect=True)


def pytest_collection_modifyitems(config, items):
    selected = []
    deselected = []
    sampled = set()  # The `matrix` tests of which one case is selected already.
    for test in items:
        function = test.nodeid.partition("[")[0]
        if should_run(test, config.option) and function not in sampled:
            selected.append(test)
            if is_marked(test, "matrix") and not config.option.full:
                sampled.add(function)
        else:
            deselected.append(test)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def should_run(test, options):
    if is_marked(test, "soak"):
        return "REMOTEOBJ_SOAK" in os.environ
    if not is_in_suite(test, options.suite):
        return False
    if options.full:
        return True
    if is_marked(test, "release"):
        return False
    if is_repeat(test, options.suite):
        return is_marked(test, "smoke")
    return True


def is_repeat(test, suite):
    """Whether this is a test of the quick suite, on another backend, Python or system."""
    if is_marked(test, "extended") or is_in_folder(test, "ray", "windows"):
        return False
    return suite != "quick" or IS_WINDOWS


def is_in_suite(test, suite):
    if is_marked(test, "extended"):
        return suite == "extended"
    if not is_repeat(test, suite):
        return True
    if is_about_batches(test) and not is_marked(test, "contract", "not_forked"):
        return False
    if IS_WINDOWS:
        return not is_marked(test, "posix")
    if suite == "ray" and is_marked(test, "not_on_ray"):
        return False
    return uses_fixture(test, *VARIANTS[suite])


def is_about_batches(test):
    if uses_fixture(test, "make_batch", "make_async"):
        return True
    return is_in_folder(test, "batch", "envs", "step")


def is_marked(test, *markers):
    return any(test.get_closest_marker(marker) for marker in markers)


def is_in_folder(test, *folders):
    return test.path.parent.name in folders


def uses_fixture(test, *fixtures):
    return any(fixture in test.fixturenames for fixture in fixtures)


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
