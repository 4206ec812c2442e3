"""Starting workers from wherever users run."""

import os
import socket
import subprocess
import sys
import threading
import time

import gymnasium
import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, RayBackend
from tests.support import objects
from tests.support.envs import Echo, echoes
from tests.support.objects import Thing
from tests.support.processes import finish, run_script, start_script
from tests.support.scripts import EXPECTED, UNGUARDED


@pytest.mark.parametrize("start", ["fresh", pytest.param("fork", marks=pytest.mark.posix)])
def test_an_unguarded_script(tmp_path, start):
    assert run_script(tmp_path, UNGUARDED.replace("START", repr(start))) == EXPECTED


def test_python_dash_c():
    command = [sys.executable, "-c", UNGUARDED.replace("START", "'fresh'")]
    assert subprocess.check_output(command, text=True) == EXPECTED


def test_import_brings_in_no_optional_package(tmp_path):
    source = """
        import sys, remoteobj
        print({"gymnasium", "textworld", "stable_baselines3", "torch", "ray"} & set(sys.modules))
    """
    assert run_script(tmp_path, source) == "set()\n"


def test_search_path_folder_and_modules_loaded_by_file_carry_over(tmp_path):
    for name in "on_path", "by_file":
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}_module.py").write_text(f"def name(*_): return '{name}'")
    source = """
        import importlib.util, os, sys, remoteobj
        sys.path.append(os.path.abspath("on_path"))
        import on_path_module
        spec = importlib.util.spec_from_file_location("no.such.name", "by_file/by_file_module.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules["no"] = sys.modules["no.such"] = type(sys)("no")
        os.chdir("on_path")
        with remoteobj.ChildProxy(on_path_module.name) as proxy:
            print(proxy.call_sync("upper"), proxy.apply_sync(module.name))
            print(proxy.apply_sync(lambda _: os.getcwd()) == os.getcwd())
    """
    assert run_script(tmp_path, source) == "ON_PATH by_file\nTrue\n"


def test_a_lock_held_in_the_caller_is_free_in_workers():
    with objects.LOCK, AsyncBatch(echoes(9, 9)) as batch:
        assert batch.apply(lambda _: objects.LOCK.locked()) == [False, False]


def test_a_module_that_starts_a_thread_on_import_still_has_it(tmp_path):
    (tmp_path / "threaded.py").write_text(
        "import threading, time\n"
        "thread = threading.Thread(target=time.sleep, args=(99,), daemon=True)\n"
        "thread.start()\n"
        "class Env:\n"
        "    reset = step = thread.is_alive\n"
    )
    source = """
        import remoteobj, threaded
        with remoteobj.AsyncBatch([threaded.Env] * 2) as batch:
            print(batch.apply(lambda env: env.reset()))
    """
    assert run_script(tmp_path, source) == "[True, True]\n"


def test_an_import_that_hangs_times_out(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import sys, time\nif 'script' not in sys.modules['__main__'].__dict__: time.sleep(999)\n"
        "class Env: pass"
    )
    source = """
        script = True
        import psutil, remoteobj, slow
        try:
            remoteobj.AsyncBatch([slow.Env] * 2, backend=remoteobj.ProcessBackend(start_timeout=1))
        except remoteobj.CallTimeout:
            print(psutil.Process().children())
    """
    assert run_script(tmp_path, source) == "[]\n"


@pytest.mark.not_forked("a fork inherits the registry")
def test_registered_envs_carry_over(backend, closing, monkeypatch):
    class Local(Echo):
        pass

    for name, entry in {
        "Imported-v0": Echo,
        "Local-v0": Local,
        "Lambda-v0": lambda: Echo(),
    }.items():
        spec = gymnasium.envs.registration.EnvSpec(name, entry, disable_env_checker=True)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    lock = threading.Lock()
    monkeypatch.setitem(gymnasium.registry, "Stuck-v0", type(spec)("Stuck-v0", lambda: lock))
    names = "Imported-v0", "Local-v0", "Lambda-v0"
    env_fns = [lambda name=name: gymnasium.make(name) for name in names]
    batch = closing(AsyncBatch(env_fns, backend=backend()))
    assert batch.get("unwrapped.__class__") == [Echo, Local, Echo]


@pytest.mark.smoke
@pytest.mark.contract
def test_a_factory_runs_once_and_never_in_the_caller(make_async, tmp_path):
    def factory():
        objects.append_line(tmp_path / "builds", os.getpid())
        env = Echo()
        env.value = socket.create_server(("127.0.0.1", 0))
        return env

    make_async([factory] * 3).reset()
    pids = (tmp_path / "builds").read_text().split()
    assert len(pids) == 3 and str(os.getpid()) not in pids


@pytest.mark.posix
def test_fork_needs_no_pickling():
    lock = threading.Lock()
    with ChildProxy(lambda: lock, backend=ProcessBackend(start="fork")) as proxy:
        assert proxy.call_sync("acquire") and not lock.locked()


@pytest.mark.not_on_ray("Ray sets its actors' environment")
def test_thread_counts_and_mpi_variables(backend, monkeypatch):
    def seen(workers, **options):
        with AsyncBatch([Echo] * workers, backend=backend(**options)) as batch:
            return batch.apply(lambda _: dict(os.environ))[0]

    monkeypatch.setattr("remoteobj._backends.process.usable_cores", lambda: 8)
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("PMI_RANK", "1")
    backend()
    before = dict(os.environ)
    environ = seen(3)
    assert [environ[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")] == list("227")
    assert not {"OMPI_COMM_WORLD_RANK", "PMI_RANK"} & environ.keys()
    environ = seen(1, environ={"OMP_NUM_THREADS": "5"})
    assert environ["OMP_NUM_THREADS"] == "5" and "OPENBLAS_NUM_THREADS" not in environ
    assert dict(os.environ) == before


def test_what_an_env_prints_or_logs_shows(tmp_path):
    source = """
        import logging, os, remoteobj
        logging.basicConfig(level=logging.INFO)
        def chatter(_):
            print("printed")
            os.write(1, b"written\\n")
            logging.getLogger("env").info("logged")
            print("unfinished", end="")
            return "reply"
        with remoteobj.ChildProxy(object) as proxy:
            assert proxy.apply_sync(chatter) == "reply"
    """
    output = finish(start_script(tmp_path, source, env={"PYTHONUNBUFFERED": ""}))
    assert output == ("printed\nwritten\nunfinished", "INFO:env:logged\n")


@pytest.mark.parametrize(("start", "can_leave"), [("fresh", True), ("fork", True), ("fork", False)])
@pytest.mark.posix
def test_the_callers_terminal_never_stops_a_worker(tmp_path, start, can_leave):
    """It would stop a background job that reads from it, or writes to it under `stty tostop`."""
    source = f"""
        import os, pty, termios, remoteobj

        def use_terminal(_):
            print("printed")
            try:
                return os.read(os.open("/dev/tty", os.O_RDONLY), 1)
            except OSError:
                return "no terminal"

        pid, terminal = pty.fork()
        if not pid:
            modes = termios.tcgetattr(1)
            modes[3] |= termios.TOSTOP
            termios.tcsetattr(1, termios.TCSANOW, modes)
            if not {can_leave}:
                termios.TIOCNOTTY = termios.TIOCNXCL  # Which does nothing here.
            environ = {{"PYTHONWARNINGS": "nonsense"}}  # Makes a new interpreter print at once.
            backend = remoteobj.ProcessBackend(start={start!r}, start_timeout=20, environ=environ)
            with remoteobj.ChildProxy(object, timeout=10, backend=backend) as proxy:
                print(proxy.apply_sync(use_terminal), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        print(os.read(terminal, 4096).decode().splitlines()[-2:])
    """
    assert run_script(tmp_path, source, env={"PYTHONWARNINGS": "ignore"}) == (
        "['printed', 'no terminal']\n"
    )


@pytest.mark.contract
@pytest.mark.posix
def test_descriptors_above_1024(make_async):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    taken = [os.dup(0) for _ in range(1100)]
    try:
        assert make_async(echoes()).get("id") == [0, 1, 2, 3]
    finally:
        for fd in taken:
            os.close(fd)


@pytest.mark.release
@pytest.mark.timeout(180)
@pytest.mark.posix
def test_running_out_of_descriptors_at_any_point(tmp_path):
    source = """
        import os, resource, psutil, remoteobj
        from tests.support.envs import echoes
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        before, refusals = os.listdir("/proc/self/fd"), 0
        for limit in range(len(before), 40):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            try:
                with remoteobj.AsyncBatch(echoes()) as batch:
                    batch.reset()
                    assert batch.step([1] * 4).rewards.tolist() == [1] * 4
                break
            except OSError as error:
                assert f"(ulimit -n) is {limit}" in str(error), error
                refusals += 1
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))
                assert os.listdir("/proc/self/fd") == before and not psutil.Process().children()
        print(refusals > 8, limit < 39)
    """
    assert finish(start_script(tmp_path, source), 150)[0] == "True True\n"


@pytest.mark.posix
def test_the_limit_is_named_though_the_supervisor_is_slow_to_report_it(monkeypatch):
    receive = socket.recv_fds

    def drop_descriptors(*args):  # As the kernel does when there is no room for them.
        data, fds, *rest = receive(*args)
        for fd in fds:
            os.close(fd)
        time.sleep(0.1)
        return data, [], *rest

    monkeypatch.setattr(socket, "recv_fds", drop_descriptors)
    with pytest.raises(OSError, match="ulimit -n"):
        ChildProxy(Thing, backend=ProcessBackend(start="fork"))


@pytest.mark.posix
def test_an_unsupported_platform_is_explained(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(NotImplementedError, match="POSIX.*WSL"):
        ChildProxy(Thing)


@pytest.mark.posix
def test_a_missing_ray_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="extra `ray`"):
        RayBackend()
