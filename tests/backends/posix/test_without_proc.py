"""Starting workers where there is no /proc, as on macOS or in a sandbox."""

import pytest

from remoteobj import ChildProxy, ProcessBackend, WorkerDied
from tests.support.processes import ROOT, run_script

HIDE_PROC = """
import sys

def hide(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith("/proc/"):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])

sys.addaudithook(hide)
"""


@pytest.mark.parametrize("environ", [{"_REMOTEOBJ_PORTABLE": "1"}, {}], ids=["macos", "linux"])
def test_workers_start_without_proc(tmp_path, environ):
    script = """
        import gymnasium
        from remoteobj import ChildProxy, ProcessBackend, ProxyPool
        from remoteobj.compat.torch_ac import ParallelEnv
        from fractions import Fraction

        with ChildProxy(list, backend=ProcessBackend(start="fork")) as proxy:
            try:
                proxy.clone()
            except RuntimeError as error:
                print("cannot take a snapshot" in str(error))
        with ProxyPool(Fraction, 2) as pool:
            print(pool.call("as_integer_ratio").result())
        envs = ParallelEnv([gymnasium.make("CartPole-v1") for _ in range(2)])
        envs.reset()
        print(list(envs.step([0, 0]))[1])
        envs.close()
    """
    (tmp_path / "sitecustomize.py").write_text(HIDE_PROC)
    environ = environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    assert run_script(tmp_path, script, env=environ) == "True\n(0, 1)\n(1.0, 1.0)\n"


@pytest.mark.parametrize("step", ["supervisor._leave_terminal", "child._set_up"])
def test_a_fork_that_fails_to_start_shows_its_traceback(monkeypatch, capfd, step):
    monkeypatch.setattr(f"remoteobj._backends.posix.{step}", lambda *_: 1 / 0)
    with pytest.raises((WorkerDied, OSError)):
        ChildProxy(list, backend=ProcessBackend(start="fork"))
    assert "ZeroDivisionError" in capfd.readouterr().err
