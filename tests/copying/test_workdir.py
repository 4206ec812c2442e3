"""`workdir=`: a private folder for each worker, and for each of its copies."""

import mmap
import os
import re
import signal
import sqlite3
import sys
import tempfile
import textwrap
from multiprocessing.connection import Listener
from pathlib import Path

import psutil
import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, WorkerDied, register_at_copy
from tests.support.objects import Shell
from tests.support.processes import ROOT, eventually, finish, is_gone, run_script, start_script


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Every test also checks that its folders go."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield folder
    assert eventually(lambda: not os.listdir(folder))


@pytest.fixture
def template(tmp_path):
    (tmp_path / "template" / "sub").mkdir(parents=True)
    (tmp_path / "template" / "sub" / "notes").write_text("first")
    return tmp_path / "template"


def files_under(folder):
    # Unlike `rglob`, `os.walk` goes on when a worker removes a folder in the meantime.
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


@pytest.mark.not_on_ray("it has no workdir")
def test_each_worker_starts_from_the_template(backend, template, tmp_path):
    (tmp_path / "outside").write_text("outside")
    (template / "absolute").symlink_to(template / "sub" / "notes")
    (template / "escaping").symlink_to("../outside")
    template.chmod(0o500)
    with AsyncBatch([Shell] * 2, backend=backend(workdir=template), on_crash="restart") as batch:
        batch.reset()
        batch.step(["echo second > absolute", "true"])
        assert batch.step(["cat sub/notes escaping"] * 2).obs == ("second\noutside", "firstoutside")
        folders = batch.step(["pwd"] * 2).obs
        assert batch.apply(lambda _: tempfile.gettempdir()) == list(folders)
        assert batch.step(["kill -9 $PPID", "true"]).crashed[0]
        assert [*map(os.path.exists, folders)] == [False, True]
        assert batch.call("run", "cat sub/notes") == ["first"] * 2
    assert (template / "sub" / "notes").read_text() == "first"


@pytest.mark.parametrize("victim", ["caller", "supervisor", "both", "nobody"])
def test_it_is_removed_however_the_worker_ends(tmp_path, temporary, victim):
    script = f"""
        import os, time, psutil
        from remoteobj import ChildProxy, ProcessBackend
        proxy = ChildProxy(lambda: open("a", "w").close(), backend=ProcessBackend(workdir=True))
        clone = proxy.clone()
        if {victim!r} in ("supervisor", "both"):
            psutil.Process(proxy.pid).parent().kill()
        if {victim!r} in ("caller", "both"):
            os.kill(os.getpid(), 9)
    """
    with start_script(tmp_path, script) as process:
        process.communicate()
    assert process.returncode == (-signal.SIGKILL if victim in ("caller", "both") else 0)
    assert eventually(lambda: not os.listdir(temporary))


def test_removing_follows_no_link(template, temporary):
    with ChildProxy(Shell, backend=ProcessBackend(workdir=True)) as shell:
        shell.live.run(f"ln -s {template} a; mkdir b; ln -s {template}/sub b/c; chmod 0 b")
        shell.apply_sync(lambda _: [(os.mkdir("deep"), os.chdir("deep")) for _ in range(1500)])
        shell.restart()
        assert eventually(lambda: not any(temporary.glob("*/trash/*")))
        shell.live.run(f"cd ..; rmdir $TMPDIR; ln -s {template} $TMPDIR")
    assert (template / "sub" / "notes").read_text() == "first" and not os.listdir(temporary)


def test_branches_keep_apart_at_one_path(template, temporary):
    with AsyncBatch([Shell] * 3, backend=ProcessBackend(workdir=template)) as batch:
        batch.reset()
        (path,) = batch[0].step(["mkfifo pipe; ln sub/notes hard; ln -s sub soft; pwd"]).obs
        batch[0].step(["truncate -s 5G sparse; chmod 750 hard; touch -d 2001-01-01 sub"])
        listing = "stat -c '%n %F %a %h %Y %s %b' * sub/*"
        (before,) = batch[0].step([listing]).obs
        with batch[0].snapshot() as snapshot:
            batch[0].step(["rm -r sub"])
            batch.restore(snapshot)
            assert batch.step([listing] * 3).obs == (before,) * 3
            batch.step(["echo 0 > hard", f"echo 1 > {path}/sub/notes", "true"])
            assert batch.step(["cat soft/notes"] * 3).obs == ("0", "1", "first")
            assert batch.step(["pwd"] * 3).obs == (path,) * 3
        batch.recycle()
        assert eventually(lambda: len(files_under(temporary)) == 3)


class Open:
    def __init__(self):
        os.mkdir("sub")
        os.chdir("sub")
        self.log, self.folder = open("log", "w"), os.open(".", os.O_RDONLY)  # noqa: SIM115
        with open("mapped", "w+b") as file:
            file.truncate(1)
            self.map = mmap.mmap(file.fileno(), 1)
        self.nameless = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, text):
        self.log.write(text)
        self.map[:] = text.encode()
        self.nameless.write(text.encode())
        os.close(os.open(text, os.O_CREAT, dir_fd=self.folder))

    def read(self):
        self.log.flush()
        self.nameless.seek(0)
        texts = Path("log").read_text(), Path("mapped").read_text(), self.nameless.read().decode()
        return [*texts, "".join(sorted(name for name in os.listdir() if len(name) == 1))]


def test_a_clone_has_its_own_open_files_and_outlives_its_source():
    with ChildProxy(Open, backend=ProcessBackend(workdir=True)) as source:
        source.live.write("a")
        path = source.apply_sync(lambda _: os.getcwd())
        with source.clone() as first, first.clone() as second:
            for proxy, text in zip((source, first, second), "bcd", strict=True):
                proxy.live.write(text)
            assert source.live.read() == ["ab", "b", "ab", "ab"]
            source.close()
            assert not os.path.exists(path)
            assert first.live.read() == ["ac", "c", "ac", "ac"]
            first.close()
            assert second.live.read() == ["ad", "d", "ad", "ad"]


class Database:
    def __init__(self, has_hooks):
        self.connect()
        if has_hooks:
            close = lambda: self.db.close()  # noqa: E731
            register_at_copy(before=close, after_in_source=self.connect, after_in_copy=self.connect)

    def connect(self):
        self.db = sqlite3.connect("db", isolation_level=None)

    def add(self):
        self.db.executescript("create table if not exists t (v); insert into t values (0)")
        return self.db.execute("select count(*) from t").fetchone()[0]


def test_an_open_database_is_refused_with_a_remedy_that_works():
    with ChildProxy(lambda: Database(False), backend=ProcessBackend(workdir=True)) as source:
        for count in 1, 2:
            with pytest.raises(RuntimeError, match="SQLite database.*register_at_copy"):
                source.clone()
            assert source.live.add() == count
    with ChildProxy(lambda: Database(True), backend=ProcessBackend(workdir=True)) as source:
        source.live.add()
        with source.clone() as copy:
            assert [copy.live.add(), copy.live.add(), source.live.add()] == [2, 3, 2]


def run_under(command, folder, script):
    (folder / "python").write_text(f'#!/bin/sh\nexec {command} {sys.executable} "$@"')
    (folder / "python").chmod(0o755)
    head = "from remoteobj import *; from tests.support.objects import Shell\n"
    head += "shell = ChildProxy(Shell, backend=ProcessBackend(workdir=True))\n"
    return finish(start_script(folder, head + script, python=folder / "python"))[0]


def test_copies_of_copies_need_no_privileges(tmp_path):
    script = """
for depth in range(40):
    shell.live.run(f"touch {depth}")
    shell, former = shell.clone(), shell
    former.close()
print(shell.live.run("ls | wc -l; chmod 0 0"))
print(type(shell.apply(lambda _: open("0")).exception()).__name__)
"""
    drop = "setpriv --bounding-set=-all,+setfcap" if os.geteuid() == 0 else ""
    assert run_under(drop, tmp_path, script) == "40\nPermissionError\n"


def test_a_system_that_denies_it_refuses_the_copy(tmp_path):
    script = """
try:
    shell.clone()
except RuntimeError as error:
    print(error, shell.live.run("echo usable"))
"""
    # A user who is not mapped into a namespace may make no further one.
    assert run_under("unshare --user", tmp_path, script).endswith("another env instead usable\n")


IMITATIONS = {
    "AppArmor": """
        from remoteobj._copying import mounts
        with open("switch", "w") as switch:
            switch.write("1\\n")
        mounts._APPARMOR_SWITCH = os.path.abspath("switch")
    """,
    "old gVisor": """
        system = "Linux", "host", "4.4.0", "#1 SMP Sun Jan 10 15:06:54 PST 2016", "x86_64"
        os.uname = lambda: os.uname_result(system)
    """,
    "new gVisor": """
        os.uname = lambda: os.uname_result(("Linux", "host", "4.19.0-gvisor", "#1", "x86_64"))
    """,
}


@pytest.mark.parametrize(
    ("system", "words"),
    [
        ("AppArmor", "AppArmor.*python.*userns,.*apparmor_restrict_unprivileged_userns=0"),
        ("old gVisor", "Update gVisor.*CAP_SYS_ADMIN"),
        ("new gVisor", "Update gVisor.*CAP_SYS_ADMIN"),
    ],
)
def test_a_denial_names_the_system_that_causes_it(tmp_path, system, words):
    """The denial is real, and the signs of the system are imitated in the worker."""
    script = f"""
import os
shell.apply_sync(lambda _: exec({textwrap.dedent(IMITATIONS[system])!r}, {{"os": os}}))
try:
    shell.clone()
except RuntimeError as error:
    print(error)
"""
    assert re.search(words, run_under("unshare --user", tmp_path, script))


def test_a_long_temporary_folder_leaves_room_for_a_socket(temporary, monkeypatch):
    def listen(_):
        with Listener() as listener:
            return os.path.realpath(listener.address)

    place = temporary / ("long" * 30)
    place.mkdir()
    monkeypatch.setenv("TMPDIR", str(place))
    with ChildProxy(Shell, backend=ProcessBackend(workdir=True)) as source, source.clone() as copy:
        for proxy in source, copy:
            assert proxy.apply_sync(listen).startswith(str(place))
        copy.live.run("touch $TMPDIR/own")
        assert "own" in copy.live.run("ls") and "own" not in source.live.run("ls $TMPDIR")
        link = os.path.dirname(source.apply_sync(lambda _: tempfile.gettempdir()))
    assert not os.path.lexists(link)
    place.rmdir()


def test_a_full_disk_refuses_only_that_copy(tmp_path, temporary):
    script = """
shell.live.run("head -c 600000 /dev/zero > large")
try:
    shell.clone()
except RuntimeError as error:
    print("No space left" in str(error))
shell.live.run("head -c 300000 /dev/zero > small; rm large")
print(shell.clone().live.run("ls"))
"""
    mount = f'mount -t tmpfs -o size=1m none {temporary} && exec "$@"'
    assert run_under(f"unshare -Urm sh -c '{mount}' -", tmp_path, script) == "True\nsmall\n"


def test_many_restores_leave_nothing(template, temporary):
    mounts = Path("/proc/self/mounts").read_text()
    with AsyncBatch([Shell], backend=ProcessBackend(workdir=template)) as batch:
        batch.reset()
        snapshot = batch.snapshot()
        for _ in range(30):
            batch.restore(snapshot)
        supervisor = psutil.Process(batch.envs[0].pid).parent()
        assert eventually(lambda: len(supervisor.children()) == len(files_under(temporary)) == 2)
    assert Path("/proc/self/mounts").read_text() == mounts


def test_a_module_sees_the_folder_when_it_is_imported(tmp_path):
    (tmp_path / "own.py").write_text("import os\nHERE = os.getcwd()\ndef make(): return HERE")
    script = f"""
        import os, sys
        sys.path[:] = ["", {str(ROOT)!r}, *sys.path[1:]]
        import own
        from remoteobj import ProcessBackend, ProxyPool
        with ProxyPool(own.make, 2, backend=ProcessBackend(workdir=True)) as pool:
            print(len({{*pool.broadcast("lower"), os.getcwd().lower()}}))
    """
    assert run_script(tmp_path, script) == "3\n"


def test_a_bad_template(tmp_path, template):
    with pytest.raises(FileNotFoundError, match="workdir='gone' is no folder"):
        ProcessBackend(workdir="gone")
    with pytest.raises(TypeError, match="True, or the path"):
        ProcessBackend(workdir=1)
    with pytest.raises(ValueError, match="holds the temporary folder"):
        ChildProxy(Shell, backend=ProcessBackend(workdir=tmp_path))
    os.mkfifo(template / "pipe")
    with pytest.raises(OSError, match="could not copy .*pipe"):
        ChildProxy(Shell, backend=ProcessBackend(workdir=template))


def test_a_copy_that_crashes_costs_only_its_own_folder(temporary):
    with ChildProxy(Shell, backend=ProcessBackend(workdir=True)) as source:
        source.live.run("touch kept")
        with source.clone() as copy, pytest.raises(WorkerDied):
            copy.live.run("kill -9 $PPID")
        assert eventually(lambda: [path.name for path in files_under(temporary)] == ["kept"])


def test_what_cannot_be_copied_with_the_folder_is_refused():
    def rename(shell):
        shell.file = open("old", "w")  # noqa: SIM115
        shell.run("ln old new; rm old")

    with ChildProxy(Shell, backend=ProcessBackend(workdir=True)) as shell:
        job = shell.live.run("sleep 100 > /dev/null & echo $!")
        with pytest.raises(
            RuntimeError, match=rf"background processes \(pids \[{job}.*register_at"
        ):
            shell.clone()
        shell.live.run(f"kill {job}")
        assert eventually(lambda: is_gone(int(job)))
        shell.apply_sync(
            lambda _: os.waitid(
                os.P_PID, os.spawnlp(os.P_NOWAIT, "true", "true"), os.WEXITED | os.WNOWAIT
            )
        )
        shell.clone().close()  # A child that has ended is no reason.
        shell.apply_sync(rename)
        with pytest.raises(RuntimeError, match="now has another name"):
            shell.clone()


def test_a_copy_has_its_own_output_and_never_stands_in_its_sources_folder():
    def redirect(_):
        log = os.open("log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")

    with ChildProxy(Shell, backend=ProcessBackend(workdir=True)) as source:
        source.apply_sync(redirect)
        with source.clone() as copy:
            copy.apply_sync(lambda _: (os.write(1, b"one "), os.write(2, b"two")))
            assert copy.live.run("cat log") == "one two"
        assert "one" not in source.live.run("cat $TMPDIR/log")


def test_a_timer_does_not_tick_while_the_files_are_copied():
    def tick(shell):
        def handle(*_):
            os.write(log, b"!")
            shell.ticks += 1  # Apart from the write, after which the handler may run again.

        shell.run("seq 500 | xargs touch")
        shell.ticks, log = 0, os.open("log", os.O_WRONLY | os.O_CREAT)
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)

    def count(shell):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return shell.ticks - os.path.getsize("log")

    with ChildProxy(Shell, backend=ProcessBackend(workdir=True)) as source:
        source.apply_sync(tick)
        with source.clone() as copy:
            assert copy.apply_sync(count) == source.apply_sync(count) == 0
