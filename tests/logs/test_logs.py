"""Nothing that a worker logs, warns of or dies of is out of sight."""

import asyncio
import enum
import logging
import multiprocessing
import re
import threading
import time
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pytest

from remoteobj import AsyncBatch, CallTimeout, ChildProxy, WorkerDied, lend
from tests.support.envs import ACTION, Echo, echoes
from tests.support.objects import Thing, kill_self, wait_for

log = logging.getLogger("game.rules")


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("game")]


def test_records_follow_the_callers_levels_as_they_change(backend, caplog):
    def talk(_):
        log.debug("debug")
        log.info("level %d", 3, extra={"episode": {"length": 9}, "lock": threading.Lock()})
        log.warning("warning")

    with ChildProxy(Thing, backend=backend()) as proxy:
        proxy.apply_sync(talk)
        with caplog.at_level(logging.INFO, "game"):
            proxy.apply_sync(talk)
        proxy.apply_sync(talk)
        assert messages(caplog) == ["warning", "level 3", "warning", "warning"]
        record = next(record for record in caplog.records if record.msg == "level 3")
        assert (record.funcName, record.process) == ("talk", proxy.pid)
        assert record.episode == {"length": 9}


def test_a_logged_exception_keeps_its_traceback(backend, caplog):
    def fail_quietly(_):
        try:
            {}["key"]
        except KeyError:
            log.exception("failed")

    with ChildProxy(Thing, backend=backend()) as proxy:
        proxy.apply_sync(fail_quietly)
    assert "in fail_quietly" in caplog.text and "KeyError: 'key'" in caplog.text


@pytest.mark.smoke
@pytest.mark.shared_workers
@pytest.mark.contract
def test_records_and_warnings_say_which_env(make_async, caplog):
    def build():
        log.warning("built")
        return Echo()

    batch = make_async([Echo, Echo, Echo, build])
    batch.reset()
    with pytest.warns(FutureWarning, match=r"^old map \(in env 2\)$"):
        batch.step(
            [0, partial(log.error, "moved"), partial(warnings.warn, "old map", FutureWarning), 0]
        )
    batch[0].apply(lambda _: log.warning("applied"))
    assert messages(caplog) == ["built (in env 3)", "moved (in env 1)", "applied (in env 0)"]
    assert [record.env for record in caplog.records if record.name == log.name] == [3, 1, 0]


class Outdated(DeprecationWarning):
    pass


def complain(*_):
    warnings.warn("outdated", Outdated, stacklevel=1)


@pytest.mark.contract
def test_warnings_go_through_the_callers_filters(make_async):
    batch = make_async(echoes(9))
    batch.reset()
    for action, count in ("always", 3), ("default", 1), ("ignore", 0):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings(action, category=Outdated, module=__name__)
            for _ in range(3):
                batch.apply(complain)
        assert [warning.filename for warning in caught] == [__file__] * count
    with warnings.catch_warnings(action="error", category=Outdated), pytest.raises(Outdated):
        batch.step([complain])
    assert batch.last.obs[0, ACTION] == 0 and batch.step([4]).obs[0, ACTION] == 4


@pytest.mark.matrix
@pytest.mark.parametrize("start", ["fresh", "fork"])
@pytest.mark.parametrize("configured_in", ["caller", "env", "both"])
def test_a_record_is_shown_once(run, tmp_path, start, configured_in):
    module = """
        import logging
        log = logging.getLogger("game")
        log.addHandler(logging.FileHandler("log"))
        def configure(): logging.basicConfig(level="INFO", format="%(message)s")
    """
    script = f"""
        import game
        if {configured_in != "env"}: game.configure()
        def build():
            if {configured_in != "caller"}: game.configure()
            game.log.info("once")
        ChildProxy(build, backend=ProcessBackend(start={start!r})).close()
    """
    assert run(script, game=module).errors == (tmp_path / "log").read_text() == "once\n"


def flood(count, width=1, *_):
    for index in range(count):
        log.warning(str(index).zfill(width))


def numbers(caplog):
    return [int(text.split()[0].lstrip("0") or 0) for text in messages(caplog)]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_caller_that_waits_gets_every_record_in_order(backend, caplog, is_async):
    async def wait(future):
        await future

    with ChildProxy(Thing, backend=backend()) as proxy:
        future = proxy.apply(partial(flood, 2000, 10_000))
        asyncio.run(wait(future)) if is_async else future.result()
    assert numbers(caplog) == list(range(2000))


def test_a_very_long_record_or_warning_arrives_whole(backend, caplog):
    def talk(_):
        log.warning("before")
        log.warning("x" * 10**7, extra={"state": b"y" * 10**6})
        warnings.warn("z" * 10**6, Outdated, stacklevel=1)
        log.warning("after")

    with ChildProxy(Thing, backend=backend()) as proxy, pytest.warns(Outdated) as caught:
        proxy.apply_sync(talk)
    assert list(map(len, messages(caplog))) == [6, 10**7, 5]
    assert (len(caplog.records[1].state), len(str(caught[0].message))) == (10**6, 10**6)
    caplog.clear()


def test_a_step_that_floods_loses_no_record(make_async, caplog):
    batch = make_async(echoes(9, 9))
    batch.reset()
    batch.step([0, 0])
    batch.step([partial(flood, 1000, 10_000)] * 2)
    assert Counter(record.env for record in caplog.records) == {0: 1000, 1: 1000}


@pytest.mark.not_on_ray("it has no callbacks")
def test_a_command_that_keeps_calling_back_loses_no_record(backend, caplog):
    def work(_, callback):
        for index in range(1000):
            log.warning(str(index).zfill(10_000))
            callback()

    with ChildProxy(Thing, backend=backend()) as proxy:
        proxy.apply_sync(work, lend(int))
    assert numbers(caplog) == list(range(1000))


@pytest.mark.posix
def test_a_slow_handler_loses_no_record(caplog):
    def stall(record):
        time.sleep(0.02 if int(record.msg[-4:]) < 100 else 0)
        return True

    log.addFilter(stall)
    try:
        with ChildProxy(Thing) as proxy:
            future = proxy.apply(partial(flood, 1500, 10_000))
            time.sleep(0.3)
            future.result()
    finally:
        log.removeFilter(stall)
    assert numbers(caplog) == list(range(1500))


@pytest.mark.posix
def test_the_records_of_an_objects_forks_arrive(caplog):
    def work(_):
        context = multiprocessing.get_context("fork")
        children = [context.Process(target=flood, args=(500, 10_000)) for _ in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        log.warning("500")

    with ChildProxy(Thing) as proxy:
        proxy.apply_sync(work)
    assert sorted(numbers(caplog)) == sorted([*range(500), *range(501)])


def test_a_flood_that_nobody_reads_is_bounded_and_counted(backend, caplog, tmp_path):
    def work(_):
        flood(800, 100_000)
        (tmp_path / "done").touch()

    with ChildProxy(Thing, backend=backend()) as proxy:
        proxy.apply_sync(id)
        proxy.apply(work)
        wait_for(tmp_path / "done")
        proxy.apply_sync(lambda _: log.warning("999"))
    dropped = int(re.search(r" (\d+) log records and warnings were dropped", caplog.text)[1])
    assert dropped > 0 and numbers(caplog) == [*range(800 - dropped), 999]


@pytest.mark.posix
@pytest.mark.not_on_ray("records come only with replies")
def test_a_burst_of_long_records_outlasts_a_crash(backend, caplog):
    with ChildProxy(Thing, backend=backend()) as proxy, pytest.raises(WorkerDied):
        proxy.apply_sync(lambda _: (flood(2000, 3000), kill_self()))
    assert numbers(caplog) == list(range(2000))


@pytest.mark.not_on_ray("records come only with replies")
def test_records_arrive_during_a_command_and_before_a_crash(backend, caplog, tmp_path):
    def work(_):
        log.warning("working")
        wait_for(tmp_path / "go")
        log.warning("last words")
        kill_self()

    with ChildProxy(Thing, backend=backend()) as proxy:
        future = proxy.apply(work)
        while not messages(caplog):
            assert not future.done()
        (tmp_path / "go").touch()
        assert isinstance(future.exception(), WorkerDied)
    assert messages(caplog) == ["working", "last words"]


@pytest.mark.parametrize("pause", [0.001, 0])
def test_a_command_that_logs_for_ever_still_times_out(backend, pause):
    def chatter(_):
        while True:
            log.warning("still here")
            time.sleep(pause)

    with ChildProxy(Thing, timeout=1, backend=backend()) as proxy, pytest.raises(CallTimeout):
        proxy.apply_sync(chatter)


def read_null(*_):
    import ctypes

    ctypes.string_at(0)


def spin_holding_the_gil(*_):
    sum(range(10**12))


@pytest.mark.parametrize("fault", [read_null, spin_holding_the_gil])
def test_a_crash_or_a_timeout_shows_the_stack(fault, caplog, closing):
    batch = closing(AsyncBatch(echoes(9, 9), timeout=2, on_crash="restart"))
    # Importing this module must not use up the time limit.
    batch.envs[1].with_options(timeout=60).apply_sync(lambda _, function: None, fault)
    with pytest.raises(
        (WorkerDied, CallTimeout), match=f'test_logs.py", line .* in {fault.__name__}'
    ):
        batch[1].apply(fault)
    assert f"in {fault.__name__}" in caplog.text
    with pytest.raises(WorkerDied) as caught:
        batch[1].apply(kill_self)
    assert "stack" not in str(caught.value)


def test_a_repeated_warning_crowds_out_no_record(backend, caplog):
    with ChildProxy(Thing, backend=backend()) as proxy, pytest.warns(Outdated) as caught:
        proxy.apply_sync(lambda _: (list(map(complain, range(60_000))), log.warning("after"))[1])
    assert messages(caplog) == ["after"] and len(caught) < 2000


@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_an_envs_own_settings_for_warnings_and_logs_hold(run, start):
    module = """
        import logging, warnings
        warnings.filterwarnings("error", "unstable")
        logging.getLogger("quiet").addHandler(logging.NullHandler())
        logging.getLogger("loud").setLevel("INFO")
        def pay():
            logging.getLogger("private").propagate = False
            logging.getLogger("private").addHandler(logging.NullHandler())
            for name in "quiet", "private", "loud": logging.getLogger(name).warning(name)
            try: warnings.warn("unstable")
            except UserWarning: return 1.0
    """
    script = f"""
        import logging, game
        logging.getLogger("loud").setLevel("ERROR")
        class Env(Base):
            def pay(self): return game.pay()
        say(rewards(Env, backend=ProcessBackend(start={start!r})))
    """
    result = run(script, game=module)
    assert (result.said, result.errors) == ([1, 1], "")


@pytest.mark.parametrize("action", ["default", "ignore", "once"])
@pytest.mark.parametrize("stacklevel", [1, 2])
def test_a_warning_that_would_not_show_is_not_sent(make_async, monkeypatch, action, stacklevel):
    class Warns(Echo):
        def step(self, move):
            with warnings.catch_warnings():  # After this, Python forgets what it has shown.
                pass
            text = f"step {self.time}" if action == "ignore" else f"again {id(self)}"
            warnings.warn(text, Outdated, stacklevel=stacklevel)
            return super().step(move)

    batch, sent = make_async([partial(Warns, 0, 99)] * 2), []
    batch.reset()
    with warnings.catch_warnings(record=True, action=action, category=Outdated) as caught:
        for _ in range(30):
            batch.step([0, 0])
        assert len(caught) == (0 if action == "ignore" else 2)
        monkeypatch.setattr(
            "remoteobj._proxy.owning.WORKER_HOOKS.replay_log", lambda *notice: sent.append(notice)
        )
        batch.step([0, 0])
        assert not sent
        warnings.simplefilter("always")
        batch.step([0, 0])
        assert len(sent) == 2


def test_a_repeat_shows_again_in_each_catch_warnings(backend):
    with ChildProxy(Thing, backend=backend()) as proxy:
        for _ in range(2):
            with warnings.catch_warnings(record=True, action="default") as caught:
                proxy.apply_sync(complain), proxy.apply_sync(complain)
            assert len(caught) == 1


@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_a_warning_about_its_caller_shows_at_the_users_line(run, start):
    module = """
        import warnings
        class Library:
            def old(self): warnings.warn("use new", DeprecationWarning, stacklevel=2)
            async def slow(self): warnings.warn("use new", DeprecationWarning, stacklevel=2)
            reset = step = old
    """
    script = f"""
        import asyncio, library
        backend = ProcessBackend(start={start!r})
        async def main():
            await proxy.call("slow")  # 4
            await batch.acall("old")  # 5
        with ChildProxy(library.Library, backend=backend) as proxy:
            proxy.call_sync("old")  # 1
            proxy.live.old()  # 2
            future = proxy.call("old")  # 3
            future.result()
            with AsyncBatch([library.Library], backend=backend) as batch:
                asyncio.run(main())
                batch.call("old")  # 6
    """
    assert re.findall(r"# (\d)", run(script, library=module).errors) == list("123456")


def test_levels_that_are_enums_or_have_added_names(make_async, caplog, monkeypatch):
    level = enum.IntEnum("Level", {"NOTICE": 25}).NOTICE
    for name in "_levelToName", "_nameToLevel":
        monkeypatch.setattr(logging, name, dict(getattr(logging, name)))
    logging.addLevelName(level, "NOTICE")
    batch = make_async(echoes(9))
    batch.reset()
    with caplog.at_level(level, "game"):
        batch.step(np.zeros(1, int))
        batch.apply(lambda _: log.log(level, "by an enum"))
        batch.apply(lambda _: log.log(logging.getLevelName("NOTICE"), "by name"))
    records = [record for record in caplog.records if record.name == log.name]
    assert [(each.levelno, each.levelname) for each in records] == [(25, "NOTICE")] * 2
