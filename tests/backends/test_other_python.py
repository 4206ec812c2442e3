"""Workers in other environments: `python` is each of those that the Makefile makes."""

import asyncio
import collections
import dataclasses
import datetime
import http
import inspect
import io
import os
import pathlib
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest

from remoteobj import (
    AsyncBatch,
    CallTimeout,
    ChildProxy,
    ProcessBackend,
    RemoteError,
    SerializationError,
    WorkerDied,
    by_name,
    lend,
)
from tests.support.environments import environment
from tests.support.processes import ROOT, descendants, run_script

ELSEWHERE = f"{ROOT}/tests/support/elsewhere"
THING, WALK = by_name("only_there:Thing"), by_name("only_there:Walk")


@pytest.fixture
def there(python):
    return ProcessBackend(python=python, environ={"PYTHONPATH": ELSEWHERE})


@pytest.fixture
def thing(there, closing):
    return closing(ChildProxy(THING, backend=there, on_crash="restart"))


def is_same_version(proxy):
    return proxy.live.evaluate("tuple(sys.version_info[:2])") == sys.version_info[:2]


def test_it_has_its_own_packages_and_programs(python, thing):
    find = "__import__('importlib.util').util.find_spec(values[0])"
    assert thing.live.evaluate("sys.prefix") == str(python)
    assert thing.live.evaluate(find + ".origin", "numpy").startswith(str(python))
    assert thing.live.evaluate(find, "pytest") is None
    own = thing.live.evaluate(f"getattr({find}, 'origin', sys.prefix)", "cloudpickle")
    assert own.startswith(str(python))
    assert thing.live.run("python", "-c", "import sys; print(sys.prefix)") == str(python)


def test_it_has_the_scripts_folder_and_nothing_else_of_the_callers(python, tmp_path):
    (tmp_path / "beside.py").write_text("def names(): import sys; return sys.path")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "callers.py").write_text("class Own: pass")
    script = f"""
        import os, callers
        from remoteobj import ChildProxy, ProcessBackend, by_name
        backend = ProcessBackend(python={str(python / "bin" / "python")!r})
        os.chdir("/")
        print(ChildProxy(by_name("beside:names"), backend=backend).live[0])
        try:
            ChildProxy(by_name("callers:Own"), backend=backend)
        except ModuleNotFoundError as error:
            print(error)
    """
    env = {"PYTHONPATH": f"{ROOT}:{tmp_path}/lib", "PYTHONSAFEPATH": "", "PYTHONOPTIMIZE": "1"}
    assert run_script(tmp_path, script, env=env) == f"{tmp_path}\nNo module named 'callers'\n"


GRID = np.arange(24.0).reshape(2, 3, 4)
VALUES = [
    *(GRID, GRID.T, GRID.transpose(1, 0, 2), GRID[:, ::2], np.zeros(10**5, ">i4"), np.array(3)),
    *(np.array(["a", "bc"]), np.array([{}, 1], object), np.zeros(0), np.zeros(2, "i1,f8")),
    *(
        np.array(["2020-01-01"], "M8[D]"),
        np.rec.array([(1, 2.0)]),
        np.ma.array([1, 2], mask=[0, 1]),
    ),
    *(np.float32(1.5), np.bool_(True), np.str_("é"), np.uint64(2**63), np.timedelta64(1, "s")),
    *(np.dtype("f2"), np.dtype([("a", "u1", 2)], align=True), np.bool_, np.float32),
    *(pathlib.Path("a/b"), datetime.date(2020, 1, 1), collections.OrderedDict(a={1}), range(3)),
]


@pytest.mark.smoke
def test_values_go_there_and_back(thing):
    with warnings.catch_warnings(action="error"):
        for value in VALUES:
            back = thing.call_sync("evaluate", "values[0]", value)
            assert (type(back), repr(back)) == (type(value), repr(value))
            assert repr(thing.live.evaluate("[values[0]]", value)) == repr([value])
    assert thing.live.evaluate("float(values[0][2, 1, 3])", GRID.transpose(1, 0, 2)) == 23


def test_random_generators_go_on_there(thing):
    for make in np.random.default_rng, np.random.RandomState:
        (generator := make(1)).normal()
        back = thing.call_sync("evaluate", "values[0].normal(), values[0]", generator)
        assert [back[0], back[1].normal()] == [generator.normal(), generator.normal()]


def test_a_callable_that_stays_can_be_called(thing):
    assert thing.live.evaluate("__import__('only_there').Secret")(3).value == 3


def test_a_class_that_the_caller_lacks(thing):
    with pytest.raises(SerializationError, match="lacks only_there.Secret"):
        thing.call_sync("secret")
    assert thing.live.secret().value == 7
    assert thing.live.colour.name == "RED"
    first, second = thing.live.secrets()
    assert (first.value, second) == (1, {2})
    with pytest.raises(RemoteError, match="Mishap: odd") as caught:
        thing.live.fail(is_own=True)
    assert "only_there.py" in str(caught.value.__cause__)


def test_an_enum_that_both_sides_have_imported_is_the_callers_own(thing):
    safe = "__import__('numpy')._globals._CopyMode.ALWAYS"
    assert thing.live.evaluate(safe) is np._globals._CopyMode.ALWAYS
    assert thing.live.evaluate("__import__('http').HTTPStatus.OK") is http.HTTPStatus.OK


def test_an_error_whose_class_the_caller_lacks_has_its_built_in_bases(thing):
    with pytest.raises(KeyError, match="Missing") as caught:
        thing.live.evaluate("exec('import only_there; raise only_there.Missing(3)')")
    assert isinstance(caught.value, OSError) and isinstance(caught.value, RemoteError)


def test_a_call_changes_the_callers_arguments(thing):
    items, array, generator = [2, 1], np.zeros(2), np.random.default_rng(0)
    changes = "values[0].sort(), values[1].fill(3), values[2].random()"
    *_, drawn = thing.live.evaluate(changes, items, array, generator)
    assert (items, array.tolist()) == ([1, 2], [3, 3])
    assert [drawn, generator.random()] == np.random.default_rng(0).random(2).tolist()


def test_a_result_that_was_dropped_is_not_kept(thing):
    thing.live.evaluate("self.add(__import__('collections').deque([1]))")
    count = "sys.getrefcount(self.items[0])"
    before = thing.live.evaluate(count)
    assert thing.live.evaluate("self.items[0]") == collections.deque([1])
    assert thing.live.evaluate(count) == before


@pytest.mark.smoke
def test_live_lend_errors_and_logs(thing, caplog):
    thing.live.items.append(1)
    assert str(inspect.signature(thing.live.add)) == "(item: int = 0) -> int"
    assert thing.apply_sync(by_name("only_there:double", factor=3)) == [3]
    thing.live.call_back(lend(lambda number: number + 1), file := io.BytesIO())
    assert file.getvalue() == b"21"
    with pytest.raises(KeyError, match="usual") as caught:
        thing.live.fail()
    assert "in fail" in str(caught.value.__cause__)
    with pytest.warns(UserWarning, match="a warning"):
        thing.live.speak()
    assert caplog.messages == ["a record"]


@pytest.mark.smoke
def test_coroutines(thing):
    async def main():
        assert await thing.live.rename("a") is None
        with pytest.raises(CallTimeout):
            await thing.with_options(soft_timeout=0.1).live.rename("lost", 60)
        assert await thing.live.rename("b") == "a"
        assert [number async for number in thing.live.count()] == [0, 1, 2]
        assert [number async for number in thing.stream("count")] == [0, 1, 2]

    asyncio.run(main())


@pytest.mark.smoke
def test_limits_crashes_and_clones(thing):
    thing.live.add(1)
    with pytest.raises(CallTimeout):
        thing.with_options(soft_timeout=0.1).live.sleep(60)
    with thing.clone() as clone:
        assert (clone.live.add(2), thing.live.add(3)) == (2, 2)
    with pytest.raises(CallTimeout, match="in sleep"):
        thing.with_options(timeout=0.2).live.sleep(60)
    with pytest.raises(WorkerDied, match="SIGABRT"):
        thing.live.evaluate("os.abort()")
    assert thing.live.add() == 1


def test_a_pool_shares_multiprocessing_objects(python, tmp_path):
    script = f"""
        import multiprocessing
        from remoteobj import ProcessBackend, ProxyPool, by_name
        context = multiprocessing.get_context("spawn")
        value, queue = context.Value("i", 3), context.Queue()
        there = ProcessBackend(python="{python}", environ={{"PYTHONPATH": "{ELSEWHERE}"}})
        with ProxyPool(by_name("only_there:Thing", value, queue), 2, backend=there) as pool:
            value.value = 4
            pool.broadcast("evaluate", "self.shared[1].put(self.shared[0].value)")
            print(queue.get(), queue.get())
    """
    assert run_script(tmp_path, script) == "4 4\n"


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.smoke
def test_a_batch(there, monkeypatch, portable):
    if portable:
        monkeypatch.setenv("_REMOTEOBJ_PORTABLE", "1")
    options = {"backend": there, "on_crash": "restart", "recycle_after": 2}
    with AsyncBatch([WALK] * 2, "same_step", **options) as batch:
        batch.set("stride", 2)
        batch.reset(seed=[0, 1])
        pids = batch.stats().pids
        for expected in [4, 5], [8, 9]:
            step = batch.step(np.array([2, 2]))
            assert step.obs["at"].dtype == np.float32 and step.obs["is_far"].dtype == bool
            assert step.obs["at"][:, 0].tolist() == expected and step.infos["name"] == ["walk"] * 2
        assert batch.step([2, 2]).final_obs[1]["at"][0] == 13
        batch.reset(seed=[0, 0])
        assert set(batch.stats().pids).isdisjoint(pids)
        assert batch.step([-1, 0]).crashed.tolist() == [True, False]
        assert batch.get("stride") == [2, 2]


@pytest.mark.smoke
def test_snapshots(there):
    with AsyncBatch([WALK] * 2, backend=there) as batch:
        batch.reset(seed=[1, 2])
        with batch[:1].snapshot() as snapshot:
            batch.step([5, 5])
            batch.restore(snapshot)
        step = batch.step([1, 2])
        assert step.obs["at"][:, 0].tolist() == [2, 3] and step.rewards.tolist() == [0.5, 0.5]
        assert step.infos["even"] == [True, False]


@pytest.mark.smoke
def test_the_extension_is_used_where_it_fits(thing):
    found = thing.live.evaluate("__import__('remoteobj._step.loop')._step.loop.IN_USE")
    # A checkout has a build for each version of Python that it has been installed in.
    suffix = thing.live.evaluate("__import__('sysconfig').get_config_var('EXT_SUFFIX')")
    is_built = (ROOT / "remoteobj" / "_step" / f"loop_c{suffix}").exists()
    is_wanted = os.environ.get("REMOTEOBJ_PURE_PYTHON") != "1"
    assert found == ("compiled" if is_built and is_wanted else "pure Python")


def test_a_space_that_the_caller_lacks_does_not_stop_a_batch(there, caplog):
    with AsyncBatch([by_name("only_there:OddSpace")], backend=there) as batch:
        assert batch.single_observation_space is None and "only_there.Secret" in caplog.text
        assert batch.reset().obs["at"].shape == (1, 3)


@pytest.mark.smoke
def test_code_by_value_needs_the_same_version(there, thing, tmp_path):
    def factory():
        return (tmp_path / "ran").touch()

    if is_same_version(thing):
        assert ChildProxy(lambda: [1], backend=there).apply_sync(lambda own: own * 2) == [1, 1]
        assert thing.call_sync("evaluate", "lambda: 3")() == 3
        return
    before = descendants()
    with pytest.raises(SerializationError, match=r"Python 3\.\d+ cannot run in 3\..*by_name"):
        ChildProxy(factory, backend=there)
    assert descendants() == before and not (tmp_path / "ran").exists()
    for value in factory, dataclasses.make_dataclass("Setting", ["level"])(1):
        with pytest.raises(SerializationError, match="by_name"):
            thing.live.add(value)
    with pytest.raises(SerializationError, match="by_name"):
        thing.call_sync("evaluate", "lambda: 3")
    assert thing.live.evaluate("lambda: 3")() == 3 and len(thing.live.items) == 0


def test_a_name_that_does_not_import(python, there):
    with pytest.raises(ModuleNotFoundError, match=f"(?s)'pytest'.*in {python}/bin") as caught:
        AsyncBatch([by_name("pytest:main")] * 2, backend=there)
    assert "Traceback" in str(caught.value.__cause__)


def test_only_the_users_own_ids_are_registered_there(monkeypatch):
    backend = ProcessBackend(python=environment("numpy1"))
    for name, entry in ("Own-v0", "only_there:Walk"), ("Library-v0", "gymnasium.envs:Missing"):
        monkeypatch.setitem(
            gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, entry)
        )
    with ChildProxy(by_name("gymnasium:registry.copy"), backend=backend) as ids:
        assert "Own-v0" in ids.live and "Library-v0" not in ids.live


def program(folder, text):
    (path := folder / "python").write_text(f"#!/bin/sh\n{text}")
    path.chmod(0o755)
    return path


def test_what_is_no_python(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="envs/gone.*does not exist"):
        ProcessBackend(python="envs/gone")
    with pytest.raises(ValueError, match="no virtualenv or conda environment"):
        ProcessBackend(python=tmp_path)
    with pytest.raises(TypeError, match="must be the path"):
        ProcessBackend(python=3.9)
    with pytest.raises(ValueError, match='start="fork".*python='):
        ProcessBackend(python=sys.executable, start="fork")
    for path in __file__, "/bin/sh", "true":
        with pytest.raises(ValueError, match="is no working Python"):
            ProcessBackend(python=path)
    monkeypatch.setattr("remoteobj._backends.other_python._ANSWER_SECONDS", 0.3)
    with pytest.raises(ValueError, match="did not answer"):
        ProcessBackend(python=program(tmp_path, "sleep 60; true"))


def test_a_script_in_place_of_python_sets_variables(tmp_path):
    wrapper = program(tmp_path, f'export ACTIVATED=yes; exec {sys.executable} "$@"')
    with ChildProxy(by_name("os:environ.copy"), backend=ProcessBackend(python=wrapper)) as environ:
        assert environ.live["ACTIVATED"] == "yes"


@pytest.mark.release
def test_the_scripts_folder_under_other_launches(tmp_path):
    (package := tmp_path / "project").mkdir()
    (package / "own.py").write_text("def make(): return 'found'")
    (package / "test_it.py").write_text(f"""
import os, remoteobj
def test_it():
    backend = remoteobj.ProcessBackend(python="{environment("numpy1")}")
    factory = remoteobj.by_name("project.own:make")
    assert remoteobj.ChildProxy(factory, backend=backend).live == "found"
if __name__ == "__main__":
    os.chdir("/")
    test_it()
""")
    pytest_program = pathlib.Path(sys.executable).with_name("pytest")
    for command in [sys.executable, "-m", "project.test_it"], [pytest_program, "-q"]:
        subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
        )


def test_an_older_gymnasiums_spaces_arrive_as_ours():
    graph = "s.Graph(s.Discrete(2), None)"  # Gymnasium 1.1 samples a graph's nodes from 0.
    text = f"s.Dict(b={graph}, a=s.MultiDiscrete([2], start=[1]), c=s.Discrete(2, start=1), seed=3)"
    code = f"(lambda s: {text})(__import__('gymnasium').spaces)"
    with ChildProxy(dict, backend=ProcessBackend(python=environment("numpy1"))) as worker:
        found = worker.apply_sync(by_name("builtins:eval", code))
    assert found == eval(text, {"s": gymnasium.spaces}) and found.sample() in found


def test_a_python_that_is_too_old(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = 3, 8, 20")
    with pytest.raises(ValueError, match="is CPython 3.8.20, and workers need CPython 3.9"):
        ProcessBackend(python=sys.executable, environ={"PYTHONPATH": str(tmp_path)})


def test_only_a_batch_needs_numpy(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "my env"], check=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    backend = ProcessBackend(python="~/my env/")
    with ChildProxy(by_name("collections:Counter", "aab"), backend=backend) as counter:
        assert counter.live["a"] == 2
        with pytest.raises(SerializationError, match="numpy"):
            counter.live["b"] = np.ones(2)
    with pytest.raises(ImportError, match="needs NumPy 1.21.*No module named 'numpy'.*pip install"):
        AsyncBatch([WALK], backend=backend)
    (next(tmp_path.glob("*/lib/*/site-packages")) / "numpy.py").write_text("__version__ = '1.19.5'")
    with pytest.raises(ImportError, match="which has 1.19.5"):
        AsyncBatch([WALK], backend=backend)
    with pytest.raises(ValueError, match="use_caller=True.*python="):
        AsyncBatch([WALK] * 2, backend=backend, use_caller=True)


def test_by_name_on_every_backend(backend):
    with ChildProxy(by_name("collections:Counter", "aab", c=5), backend=backend()) as counter:
        assert counter.call_sync("total") == 8 and counter.pid != os.getpid()
    with pytest.raises(TypeError, match="must name a function or a class"):
        ChildProxy(by_name("math:pi"), backend=backend())


@pytest.mark.parametrize("name", ["gym.make", "gym:", "envs/own.py:Env", "gym:make('x')", dict])
def test_a_bad_name(name):
    with pytest.raises((TypeError, ValueError), match='such as "gym:make"'):
        by_name(name)
