"""Time limits under suspensions, background jobs and breakpoints."""

import asyncio
import os
import signal
import subprocess
import time

import pytest

from remoteobj import AsyncBatch, CallTimeout, ChildProxy
from tests.support.objects import Shell
from tests.support.processes import descendants, eventually, is_gone, start_script

pytestmark = pytest.mark.posix


def test_a_suspension_counts_against_no_limit(tmp_path):
    source = """
        import time, threading
        from remoteobj import AsyncBatch, ChildProxy, lend
        class Env:
            def reset(self):
                return 0, {}
            def work(self, progress=lambda: None):
                open(f"began {id(self)} {time.time()}", "w").close()
                time.sleep(1), progress(), time.sleep(0.1)
            def step(self, action):
                return self.work(), 0.0, False, False, {}
        class AsyncEnv(Env):
            async def step(self, action):
                return super().step(action)
        proxy = ChildProxy(Env, timeout=3)
        batches = [AsyncBatch([env], timeout=3, soft_timeout=2.5) for env in (Env, AsyncEnv)]
        for batch in batches:
            batch.reset()
        work = [lambda batch=batch: batch.step([0]) for batch in batches]
        work.append(lambda: proxy.live.work(lend(lambda: None)))
        for each in work:
            threading.Thread(target=each).start()
    """
    with start_script(tmp_path, source) as script:
        assert eventually(lambda: len(list(tmp_path.glob("began*"))) == 3, 30)
        pids = [script.pid, *descendants(script.pid)]
        for number, seconds in (signal.SIGSTOP, 3.5), (signal.SIGCONT, 0):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(seconds)
        assert script.communicate()[1] == ""


class AsyncShell(Shell):
    async def step(self, command):
        process = await asyncio.create_subprocess_shell(command, stdout=subprocess.PIPE)
        return (await process.communicate())[0], 0.0, False, False, {}


@pytest.mark.parametrize("kind", ["proxy", "batch", "async batch"])
def test_a_background_job_that_ignores_the_interrupt_is_killed(kind, closing, tmp_path):
    if kind == "proxy":
        proxy = closing(ChildProxy(Shell, soft_timeout=1))
        run = proxy.live.run
    else:
        batch = closing(AsyncBatch([Shell if kind == "batch" else AsyncShell], soft_timeout=1))
        batch.reset()

        def run(command):
            batch.step([command])

    run(f"sleep 1000 > /dev/null & echo $! > {tmp_path}/older")
    waited_for = f"sleep 1000 & echo $! > {tmp_path}/waited; wait"
    with pytest.raises(CallTimeout):
        run(f"(sleep 1000 & echo $! > {tmp_path}/orphan); {waited_for}")
    pids = {path.name: int(path.read_text()) for path in tmp_path.iterdir()}
    assert eventually(lambda: is_gone(pids["waited"]) and is_gone(pids["orphan"]))
    assert not is_gone(pids["older"])


def test_a_breakpoint_without_a_terminal_does_not_wait_for_input(tmp_path):
    source = """
        import os
        from remoteobj import ChildProxy
        reader, writer = os.pipe()
        os.dup2(reader, 0)
        with ChildProxy(dict, timeout=20) as proxy:
            print("failed", bool(proxy.apply(lambda _: [breakpoint(), exec("pass")]).exception()))
    """
    with start_script(tmp_path, source) as script:
        assert script.communicate()[0].endswith("failed True\n")
