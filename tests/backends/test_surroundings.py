"""Whatever happens around the caller, results are unharmed and nothing is left."""

import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.processes import ROOT, descendants, eventually, finish, is_gone, start_script


@pytest.mark.matrix
@pytest.mark.parametrize("start", ["fresh", "fork"])
@pytest.mark.parametrize("redirect", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_standard_streams(run, tmp_path, redirect, start):
    script = f"""
        class Env(Base):
            def pay(self):
                print("hello")
                return float(os.write(1, b"x" * 99) + os.write(2, b"y" * 99))
        with AsyncBatch([Env] * 2, backend=ProcessBackend(start={start!r})) as batch:
            batch.reset()
            for _ in range(20):
                step = batch.step([0, 0])
                os.write(1, b"z" * 99), os.write(2, b"z" * 99)
                assert not batch.last.obs.any() and step.rewards.tolist() == [198] * 2
        open("finished", "w")
    """
    run(script, redirect=redirect)
    assert (tmp_path / "finished").exists()


def test_a_working_folder_that_is_gone(run):
    script = """
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        say(rewards(Base))
    """
    assert run(script).said == [1, 1]


@pytest.mark.matrix
@pytest.mark.parametrize("use", ["step", "proxy"])
def test_a_signal_handler_gets_its_own_answer_or_a_clear_error(run, use):
    script = f"""
        from collections import Counter
        class Env(Base):
            def echo(self, value): return value
        outcomes = Counter()
        def checkpoint(*_):
            try:
                assert batch.call("echo", "handler") == ["handler"] * 4
                assert batch.last.rewards.shape == (4,)
                outcomes["answered"] += 1
            except RuntimeError as error:
                assert "signal" in str(error)
                outcomes["refused"] += 1
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        with AsyncBatch([Env] * 4, workers=2, timeout=20) as batch:
            batch.reset()
            signal.signal(signal.SIGALRM, checkpoint)
            checkpoint()
            while min(outcomes["answered"], outcomes["refused"]) < 10:
                if {use == "step"}:
                    assert batch.step([0] * 4).rewards.tolist() == [1] * 4
                else:
                    assert batch.envs[0].call_sync("echo", 7) == 7
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        say("finished")
    """
    assert run(script).said == "finished"


@pytest.mark.release
def test_a_handler_may_close_at_any_point(run, tmp_path):
    script = """
        import itertools
        from remoteobj import ClosedError
        class Env(Base):
            def close(self): open("closed", "a").write("x")
        for point in range(0, 90, 3):
            countdown = itertools.count(point, -1)
            with AsyncBatch([Env], backend=ProcessBackend(start="fork")) as batch:
                batch.reset()
                sys.setprofile(lambda *_: next(countdown) or batch.close())
                try:
                    assert batch.step([0]).rewards.tolist() == [1]
                except ClosedError:
                    pass
                finally:
                    sys.setprofile(None)
    """
    assert run(script).errors == "" and (tmp_path / "closed").read_text() == "x" * 30


@pytest.mark.matrix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("whole_job", [False, True])
def test_a_signal_to_the_supervisor_leaves_nothing(tmp_path, number, whole_job):
    source = """
        import signal, remoteobj
        from tests.support.families import start_children
        from tests.support import objects
        from tests.support.envs import echoes
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        batch = remoteobj.AsyncBatch(echoes(9, 9))
        batch.envs[0].apply_sync(start_children)
        batch.envs[1].apply(objects.hang_ignoring_signals)
        print(flush=True)
        objects.hang()
    """
    with start_script(tmp_path, source) as script:
        script.stdout.readline()
        caller, family = psutil.Process(script.pid), descendants(script.pid)
        for process in [*caller.children(whole_job), caller] if whole_job else caller.children():
            if not is_gone(process.pid):
                process.send_signal(number)
        try:
            assert eventually(lambda: all(map(is_gone, family)))
        finally:
            script.kill()


@pytest.mark.matrix
@pytest.mark.parametrize("is_waiting", [True, False])
@pytest.mark.parametrize("resumed_first", ["caller", "workers"])
def test_a_suspension_does_not_count_against_the_timeout(tmp_path, is_waiting, resumed_first):
    source = f"""
        import time, remoteobj
        from tests.support.objects import hang
        work = lambda _: (print(flush=True), [time.sleep(0.02) for _ in range(40)], "done")[-1]
        with remoteobj.ChildProxy(list, timeout=2.5) as proxy:
            future = proxy.apply(work)
            time.sleep({0 if is_waiting else 1})
            print(future.result(), type(proxy.apply(hang).exception()).__name__)
    """
    script = start_script(tmp_path, source)
    script.stdout.readline()
    job = [psutil.Process(script.pid), *psutil.Process(script.pid).children(recursive=True)]
    for process in job:
        process.suspend()
    time.sleep(3)
    for process in job if resumed_first == "caller" else reversed(job):
        process.resume()
    assert finish(script)[0] == "done CallTimeout\n"


@pytest.mark.release
@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_the_manuals_recipe_for_coverage(tmp_path, start):
    (recipe,) = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/debugging.md").read_text())
    (tmp_path / "pyproject.toml").write_text(recipe + 'source = ["."]')
    (tmp_path / "game.py").write_text(
        "class Game:\n def reset(self):\n  return 0\n def step(self, _):\n  return 0, 0, 0, {}"
    )
    (tmp_path / "play.py").write_text(
        "import game, remoteobj\n"
        f"backend = remoteobj.ProcessBackend(start={start!r})\n"
        "def look(env):\n return 1\n"
        "with remoteobj.AsyncBatch([game.Game] * 2, backend=backend) as batch:\n"
        " batch.reset(), batch.step([0, 0]), batch.apply(look)"
    )
    for command in "run play.py", "combine", "report --fail-under 100":
        done = subprocess.run([sys.executable, "-m", "coverage", *command.split()], cwd=tmp_path)
        assert done.returncode == 0
