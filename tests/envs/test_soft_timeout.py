"""`soft_timeout` limits each env's own call."""

import asyncio
import os
import re
import subprocess
import time
from contextlib import suppress

import pytest

from remoteobj import AsyncBatch, CallTimeout, lend
from tests.support.objects import hang
from tests.support.processes import eventually, is_gone

LIMIT = 0.5
pytestmark = [pytest.mark.contract, pytest.mark.not_on_ray("it cannot interrupt")]


class Tool:
    """An action is a function to run."""

    steps = 0

    def reset(self, seed=None, options=None):
        if options:
            hang()
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps, 0.0, False, False, {"said": action()}

    def run(self, function):
        return function()


class AsyncTool(Tool):
    async def step(self, action):
        self.steps += 1
        if asyncio.iscoroutine(said := action()):
            said = await said
        return self.steps, 0.0, False, False, {"said": said}


def backtrack():
    re.match("(a+)+$", "a" * 99 + "b")  # It never lets another thread run.


async def wait():
    await asyncio.sleep(1000)


async def poll():
    while True:
        await asyncio.sleep(0)


async def nap():
    await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("env", "stuck"),
    [
        *[(Tool, hang), (AsyncTool, wait), (AsyncTool, poll), (AsyncTool, hang)],
        pytest.param(Tool, backtrack, marks=pytest.mark.posix),  # Windows signals by a thread.
    ],
)
def test_it_ends_one_episode(make_async, env, stuck):
    batch = make_async([env] * 4, "same_step", soft_timeout=LIMIT, on_error="truncate", workers=1)
    batch.reset()
    pid, quick = batch.envs[0].pid, nap if env is AsyncTool else int
    step = batch.step([quick, stuck, quick, stuck])
    assert step.truncated.tolist() == [False, True, False, True] and not step.crashed.any()
    assert [type(error) for error in step.errors[1::2]] == [CallTimeout] * 2
    assert [error.killed for error in step.errors[1::2]] == [False] * 2
    assert stuck.__name__ in str(step.errors[1].__cause__)
    assert batch.step([quick] * 4).obs.tolist() == [2] * 4 and batch.envs[1].pid == pid


@pytest.mark.smoke
def test_each_env_has_its_own_time_in_every_command(make_async):
    batch = make_async([Tool] * 6, soft_timeout=LIMIT, timeout=30, workers=1)
    batch.reset()
    assert not batch.step([lambda: time.sleep(LIMIT / 5)] * 6).dones.any()
    with pytest.raises(CallTimeout, match=r"env 1 did not finish step\(\) .* 0.5 s"):
        batch[:3].step([int, hang, int])
    assert batch.last.obs.tolist() == [2, 1, 2, 1, 1, 1]
    with pytest.raises(CallTimeout, match=r"env 2 did not finish reset\(\)"):
        batch[2].reset(options={"hang": True})
    with pytest.raises(CallTimeout, match=r"env 3 did not finish run\(\)"):
        batch.envs[3].live.run(hang)
    assert batch.envs[3].with_options(soft_timeout=None).live.run(lambda: time.sleep(0.6)) is None
    assert batch[4].call("run", lend(lambda: time.sleep(0.6))) == [None]


def test_timeout_still_kills(make_async):
    async def swallow():
        while True:
            with suppress(asyncio.CancelledError):
                await nap()

    batch = make_async([AsyncTool], soft_timeout=0.2, timeout=1)
    batch.reset()
    with pytest.raises(CallTimeout, match="killed") as caught:
        batch.step([swallow])
    assert caught.value.killed


@pytest.mark.posix
@pytest.mark.parametrize("env", [Tool, AsyncTool])
def test_only_the_calls_own_processes_are_interrupted(closing, env, tmp_path):
    """Only Linux can tell them apart."""
    command = f"echo $$ > {tmp_path}/pid; sleep 100; sleep 100"

    def serve():
        return os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "100")

    async def wait_for_shell():
        await asyncio.to_thread(subprocess.Popen(command, shell=True).wait)

    batch = closing(AsyncBatch([env] * 2, soft_timeout=LIMIT, on_error="truncate", workers=1))
    batch.reset()
    older = batch.step([serve, int]).infos["said"][0]
    step = batch.step([wait_for_shell if env is AsyncTool else lambda: os.system(command), serve])
    assert type(step.errors[0]) is CallTimeout
    assert eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))
    assert not is_gone(older) and not is_gone(step.infos["said"][1])


@pytest.mark.posix
def test_a_process_from_the_command_just_before_is_spared(closing):
    """Both begin within one tick of the clock by which the system dates processes."""

    def serve(env):
        env.server = os.posix_spawnp("sleep", ["sleep", "100"], os.environ)

    batch = closing(AsyncBatch([Tool], soft_timeout=0.1, on_error="truncate", auto_reset=True))
    batch.reset()
    batch.step([int])
    batch.envs[0].with_options(soft_timeout=None).apply(serve)
    assert type(batch.step([hang]).errors[0]) is CallTimeout
    assert not is_gone(*batch.get("server"))


def test_it_needs_workers():
    with pytest.raises(ValueError, match="use_caller=True cannot go with soft_timeout"):
        AsyncBatch([Tool] * 2, soft_timeout=1, use_caller=True)
    with pytest.raises(ValueError, match="soft_timeout must be above 0"):
        AsyncBatch([Tool], soft_timeout=0)


def test_a_coroutine_is_not_charged_for_others_or_for_callbacks(make_async):
    async def block():
        time.sleep(2 * LIMIT)

    async def block_in_a_task():
        await asyncio.ensure_future(block())

    async def call_back(env, function):
        function()
        await asyncio.sleep(LIMIT / 5)

    batch = make_async([AsyncTool] * 2, soft_timeout=LIMIT, on_error="truncate", workers=1)
    batch.reset()
    assert not batch.step([block_in_a_task, lambda: asyncio.sleep(LIMIT / 5)]).truncated[1]
    assert batch[0].apply(call_back, lend(lambda: time.sleep(2 * LIMIT))) == [None]


@pytest.mark.posix
def test_a_process_that_another_envs_task_started_is_spared(closing):
    """Only Linux can tell whose process it is."""

    async def start():
        await asyncio.sleep(0.05)
        return os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "100")

    async def serve():
        return await asyncio.ensure_future(start())

    batch = closing(AsyncBatch([AsyncTool] * 2, soft_timeout=LIMIT, on_error="truncate", workers=1))
    batch.reset()
    step = batch.step([poll, serve])
    assert step.truncated[0] and not is_gone(step.infos["said"][1])
