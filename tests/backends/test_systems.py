"""Pythons that lack functions or have new features, and containers with a CPU quota."""

import ctypes
import os
import sys
import sysconfig

import numpy as np
import pytest

from remoteobj import AsyncBatch
from remoteobj._system import cores, descriptors, poll
from tests.support.envs import ACTION, echoes

pytestmark = pytest.mark.posix


@pytest.mark.parametrize("is_glibc_old", [False, True])
def test_shared_memory_is_memory_without_memfd_create(monkeypatch, is_glibc_old):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if is_glibc_old:
        monkeypatch.setattr(ctypes.CDLL, "memfd_create", None, raising=False)
    with open(descriptors.nameless_file(), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:remoteobj")
        assert not os.get_inheritable(file.fileno())


def test_a_batch_works_without_the_functions_that_old_builds_lack(monkeypatch):
    for name in "memfd_create", "eventfd", "EFD_NONBLOCK", "preadv":
        monkeypatch.delattr(os, name, raising=False)
    with AsyncBatch(echoes(9, 9)) as batch:
        batch.reset()
        assert batch.step([3, 4]).obs[:, ACTION].tolist() == [3, 4]
        assert np.array_equal(batch.apply(lambda _: np.arange(10**5))[0], np.arange(10**5))


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Imitates the control groups of a process that sees 8 cores."""

    def enter(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cores, "_MEMBERSHIPS", str(tmp_path / "memberships"))
    monkeypatch.setattr(cores, "_ROOT", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    return enter


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "100000 50000"}, 2),
        ("2:cpu,cpuacct:/docker/1\n0::/", version_1("cpu", 400_000), 4),
        ("2:cpu,cpuacct:/job", version_1("cpu,cpuacct/job", 200_000), 2),
        ("2:cpuset:/job\n1:cpu:/", version_1("cpu", -1) | version_1("cpu/job", 100_000), 8),
        ("nonsense", {}, 8),
    ],
)
def test_the_usable_cores_follow_a_quota(container, memberships, files, expected):
    container(memberships, files)
    assert cores.usable_cores() == expected


def test_workers_threads_and_spinning_follow_a_quota(container, monkeypatch):
    container("0::/", {"cpu.max": "200000 100000"})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with AsyncBatch(echoes(9, 9, 9, 9), workers="auto") as batch:
        found = batch.apply(lambda _: (os.getpid(), os.environ["OMP_NUM_THREADS"]))
    assert [threads for _, threads in set(found)] == ["1", "1"]
    assert poll.Spinner(poll.SHORT_SPIN).run(lambda seconds: seconds) == 0


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_the_gil_stays_off(run):
    script = """
        class Env(Base):
            def pay(self): return float(sys._is_gil_enabled())
        say([*rewards(Env), sys._is_gil_enabled()])
    """
    assert run(script).said == [0, 0, False]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_context_aware_warning_filters_apply(run, monkeypatch, start):
    monkeypatch.setenv("PYTHON_CONTEXT_AWARE_WARNINGS", "1")
    script = f"""
        import warnings
        class Env(Base):
            def pay(self):
                warnings.warn("leak", ResourceWarning)
                return 1.0
        with warnings.catch_warnings(action="ignore"):
            batch = AsyncBatch([Env], backend=ProcessBackend(start={start!r}))
            batch.reset()
        counts = []
        for action in "ignore", "always", "default", "default", "ignore":
            with warnings.catch_warnings(record=True, action=action) as caught:
                for _ in range(3):
                    batch.step([0])
            counts.append(len(caught))
        say(counts)
    """
    assert run(script).said == [0, 3, 1, 1, 0]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")
@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_code_that_is_sent_can_use_lazy_imports(run, start):
    script = f"""
        lazy import xml.dom.minidom
        lazy import colorsys as colours
        lazy from fractions import Fraction
        lazy import game, not_installed
        from remoteobj import SerializationError
        class Parser:
            def tag(self): return xml.dom.minidom.parseString("<a/>").firstChild.tagName
            def run(self, function): return function()
        with ChildProxy(Parser, backend=ProcessBackend(start={start!r})) as proxy:
            found = [proxy.call_sync("tag"), proxy.apply_sync(lambda _: str(Fraction(2, 4)))]
            found.append(proxy.live.run(lambda: colours.__name__))
            found.append(proxy.call_sync("run", game.make()))
            try:
                proxy.apply_sync(lambda _: not_installed.VALUE)
            except SerializationError as error:
                found.append("No module named 'not_installed'" in str(error))
        say(found)
    """
    game = """
        lazy import wave
        def make(): return lambda: wave.__name__
    """
    assert run(script, game=game).said == ["a", "1/2", "colorsys", "wave", True]
