"""Ctrl-C at any moment."""

import itertools
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import pytest

from remoteobj import (
    AsyncBatch,
    ChildProxy,
    ProcessBackend,
    ProxyPool,
    SyncBatch,
    WorkerDied,
    as_completed,
    lend,
)
from tests.support.envs import ACTION, ID, TIME, echoes
from tests.support.objects import Thing, kill_self
from tests.support.processes import descendants, eventually, finish, start_script

# Each point of a replacement takes a new process, so only `make soak` tries them all.
STRIDE = 1 if "REMOTEOBJ_SOAK" in os.environ else 17


def interrupted_everywhere(work, stride=1, handler=None):
    """Run `work` again and again, interrupted one point later each time, until it gets through.

    The points are where CPython delivers signals: on entering a function, and after a call.
    The interrupt is Ctrl-C, whose traceback is kept as in a notebook; or else a `handler`.
    """
    for point in itertools.count(0, stride):
        countdown = itertools.count(point, -1)

        def profile(frame, event, argument, countdown=countdown):
            # Before Python 3.13, `logging` would keep its lock, and hang a later test's threads.
            if frame.f_globals.get("__name__") == "logging":
                return
            if event in ("call", "c_return") and next(countdown) == 0:
                (handler or signal.default_int_handler)(signal.SIGINT, frame)

        try:
            sys.setprofile(profile)
            work()
        except KeyboardInterrupt as error:
            _kept = error
        finally:
            sys.setprofile(None)
        if next(countdown) > 0:
            assert point > 20
            return
        yield point


def finishes_in_another_thread(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
class TestOtherThreadsGoOn:
    """The interrupted thread would not notice a re-entrant lock that it has left held."""

    def test_after_a_call(self):
        with ChildProxy(Thing) as proxy:
            call = partial(proxy.call_sync, "echo", 1)
            for _ in interrupted_everywhere(call):
                assert finishes_in_another_thread(call)

    def test_after_a_reset_in_the_caller(self):
        with SyncBatch(echoes(9, 9)) as batch:
            for _ in interrupted_everywhere(batch.reset):
                assert finishes_in_another_thread(batch.reset)

    @pytest.mark.posix
    def test_after_real_signals(self):
        script = """
            import signal
            from remoteobj._system.locks import new_lock

            def spin(lock):
                signal.setitimer(signal.ITIMER_REAL, 0.0002)
                while True:
                    with lock:
                        pass

            signal.signal(signal.SIGALRM, signal.default_int_handler)
            for _ in range(500):
                lock = new_lock()
                try:
                    spin(lock)
                except KeyboardInterrupt:
                    assert lock.acquire(blocking=False)
        """
        subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
class TestAtEveryPoint:
    """An interrupt that lands in a finalizer is reported by Python and goes no further."""

    @pytest.mark.parametrize("size", [1, 5_000, 30_000])
    def test_call(self, size, monkeypatch):
        with ChildProxy(Thing, timeout=30) as proxy:
            # With no shared memory to use, large messages take many writes.
            if size == 30_000:
                monkeypatch.setattr("remoteobj._wire.shm.ShmRegion.write", lambda *_: None)
            for point in interrupted_everywhere(lambda: proxy.call_sync("echo", np.zeros(size))):
                assert (proxy.call_sync("echo", np.full(size, point)) == point).all()

    @pytest.mark.parametrize(
        "kind",
        [
            *(SyncBatch, AsyncBatch, partial(AsyncBatch, use_caller=True)),
            partial(AsyncBatch, workers=1, soft_timeout=50),
        ],
    )
    @pytest.mark.parametrize("quiet", [False, True])
    def test_step(self, kind, quiet):
        with kind(echoes(10**6, 10**6, quiet=quiet)) as batch:
            batch.reset()
            actions = np.zeros(2, int) if quiet else [0, 0]  # Each kind travels in its own way.
            own_stream = random.getstate()
            for point in interrupted_everywhere(lambda: batch.step(actions)):
                assert random.getstate() == own_stream
                assert batch.last.obs[:, ID].tolist() == batch.stats().ids.tolist() == [0, 1]
                step = batch.step([point] * 2)
                assert step.obs[:, [ID, ACTION]].tolist() == [[0, point], [1, point]]
                assert step.obs[:, TIME].tolist() == batch.get("time")

    @pytest.mark.matrix
    @pytest.mark.posix
    @pytest.mark.parametrize("kind", [SyncBatch, partial(AsyncBatch, use_caller=True)])
    @pytest.mark.parametrize("options", [{}, {"on_error": "truncate"}, {"isolate_rng": False}])
    @pytest.mark.parametrize("is_view", [False, True])
    def test_a_handler_that_resets_or_steps(self, kind, options, is_view):
        refusals = []

        def handler(*_):
            for command in batch.reset, lambda: batch.step([8, 8]), lambda: batch.call("reset"):
                try:
                    command()
                except RuntimeError as error:
                    refusals.append(str(error))

        def work():
            step = (batch[[1, 0]] if is_view else batch).step([7, 7])
            assert step.obs[:, ACTION].tolist() == [7, 7] and not step.was_reset.any()
            assert step.rewards.tolist() == step.obs[:, TIME].tolist()

        with kind(echoes(10**6, 10**6), **options) as batch:
            batch.reset()
            assert list(interrupted_everywhere(work, handler=handler))
        assert refusals and all("signal" in refusal for refusal in refusals)

    @pytest.mark.matrix
    @pytest.mark.posix
    @pytest.mark.timeout(180)
    @pytest.mark.parametrize(
        "name",
        ["a step that recycles", "recycle", "restart", "snapshot", "restore", "restore files"],
    )
    def test_replacing(self, name):
        options = {"recycle_after": 1} if "step" in name else {"on_crash": "restart"}
        backend = ProcessBackend(start="fork", workdir="files" in name)
        with AsyncBatch(echoes(1), "same_step", backend=backend, **options) as batch:
            batch.reset()
            snapshot = batch.snapshot() if "restore" in name else None
            taken = []

            def take_and_close():
                taken.append(batch.snapshot())
                taken[-1].close()

            work = {
                "a step that recycles": lambda: batch.step([0]),
                "recycle": batch.recycle,
                "restart": lambda: batch.step([kill_self]),
                "snapshot": take_and_close,
                "restore": lambda: batch.restore(snapshot, seed=0),
            }[name.removesuffix(" files")]
            batch.get("id")  # By then, a worker has reaped the process between it and its copy.
            processes = len(descendants())
            for point in interrupted_everywhere(work, stride=STRIDE):
                if taken:  # A snapshot stays open if Ctrl-C comes before its `close` has begun.
                    taken.pop().close()
                with suppress(WorkerDied) if name == "restart" else nullcontext():
                    batch.get("id")
                assert batch.reset().obs[0, TIME] == 0
                assert batch.step([point]).final_obs[0][ACTION] == point
                assert eventually(lambda: len(descendants()) == processes), point

    @pytest.mark.posix
    @pytest.mark.parametrize(
        "name", ["a callback", "live", "a lease", "calls that move", "as_completed"]
    )
    def test_a_pool_works_after(self, name):
        def lease():
            with pool.lease() as proxy:
                proxy.call_sync("echo")

        def move():
            pool[0].call("sleep", 0.01)
            for future in [pool.call("add", next(numbers)) for _ in range(4)]:
                future.result()

        with ProxyPool(Thing, 2, timeout=30) as pool:
            numbers = itertools.count()
            work = {
                "a callback": lambda: pool[0].call_sync("items.sort", key=lend(abs)),
                "live": lambda: pool[0].live.inner.level,
                "a lease": lease,
                "calls that move": move,
                "as_completed": lambda: list(as_completed([pool.call("echo"), pool.call("echo")])),
            }[name]
            pool[0].live.items.append(-1)
            pool[0].live.inner.level = pool[0].live.inner.deep.level
            for point in interrupted_everywhere(
                work, stride=STRIDE // 4 + 1 if work is move else 1
            ):
                assert pool.broadcast("echo", point) == [point] * 2
                assert pool.call("items.sort", key=lend(abs)).result() is None
            added = [number for items in pool.broadcast("items.copy") for number in items]
            assert len(added) == len(set(added))

    @pytest.mark.posix
    @pytest.mark.timeout(180)
    @pytest.mark.parametrize("name", ["recycling", "an item that crashes"])
    def test_a_pool_that_replaces_replicas_works_after(self, name):
        class Checker(Thing):
            def check(self, crashes):
                self.value += 1
                return kill_self() if crashes else (self.value, self.items)

        def work():
            list(pool.map("check", [name != "recycling", False], return_exceptions=True))

        options = {"recycle_after": 2} if name == "recycling" else {}
        with ProxyPool(Checker, 1, backend=ProcessBackend(start="fork"), **options) as pool:
            pool.broadcast("add", "setting")
            processes = len(descendants())
            for point in interrupted_everywhere(work, stride=STRIDE):
                (first, _), (second, items) = pool.map("check", [False, False])
                assert items == ["setting"]
                assert not options or {first, second} == {1, 2}
                pool.broadcast("echo")
                assert eventually(lambda: len(descendants()) == processes), point

    @pytest.mark.posix
    def test_a_live_call_that_changes_its_argument_and_returns_live_values(self):
        def exchange(thing, mine):
            mine.append(1)
            return [thing.inner, thing.items]

        with ChildProxy(lambda: partial(exchange, Thing()), timeout=30) as proxy:
            call = proxy.live
            inner = call([])[0]
            for point in interrupted_everywhere(lambda: call([])):
                again, items = call(mine := [point])
                assert again is inner and items == [] and mine == [point, 1]

    @pytest.mark.parametrize("name", ["reset", "send and recv", "recv by halves", "get", "load"])
    def test_reset_works_after(self, name):
        with AsyncBatch(echoes(9, 9), on_crash="restart") as batch:
            work = {
                "reset": batch.reset,
                "send and recv": lambda: (batch.send([0, 0]), batch.recv()),
                "recv by halves": lambda: (batch.send([0, 0]), batch.recv(1), batch.recv(1)),
                "get": lambda: batch.get("time"),
                "load": lambda: batch.load(["a", "b"]),
            }[name]
            batch.reset()
            for point in interrupted_everywhere(work):
                assert batch.reset().obs[:, TIME].tolist() == [0, 0]
                assert batch.step([point] * 2).obs[:, [TIME, ACTION]].tolist() == [[1, point]] * 2


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.posix
def test_ctrl_c_to_the_process_group(tmp_path, workers):
    script = start_script(
        tmp_path,
        f"""
        import signal
        from remoteobj import AsyncBatch
        from tests.support.envs import ACTION, TIME, echoes

        with AsyncBatch(echoes(*[10**9] * 4), workers={workers}) as batch:
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            for round in range(30):
                batch.reset()
                assert batch.step([round] * 4).obs[:, [TIME, ACTION]].tolist() == [[1, round]] * 4
                try:
                    print("stepping", flush=True)
                    while True:
                        batch.step([99] * 4)
                except KeyboardInterrupt:
                    pass
        print("closed")
        """,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while script.stdout.readline() == "stepping\n":
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGINT)
    assert finish(script) == ("", "")


@pytest.mark.not_on_ray("Ray handles its actors' signals")
@pytest.mark.posix
def test_a_worker_ignores_sigint(backend):
    with ChildProxy(Thing, backend=backend()) as proxy:
        os.kill(proxy.pid, signal.SIGINT)
        assert proxy.call_sync("sleep", 0.1, "alive") == "alive"


@pytest.fixture
def ctrl_c_raises():
    """Even where the tests run in the background, with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.smoke
@pytest.mark.contract
def test_real_interrupts_never_leave_a_stale_reply(make_async, ctrl_c_raises):
    batch = make_async(echoes(*[10**9] * 4))
    for turn in range(20):
        batch.reset()
        assert batch.step([turn] * 4).obs[:, [TIME, ACTION]].tolist() == [[1, turn]] * 4
        go = threading.Lock()
        go.acquire()
        thread = threading.Thread(target=interrupt_after, args=(go, turn / 2000))
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            go.release()
            while True:
                batch.step([99] * 4)
        thread.join()


def interrupt_self():
    if os.name == "nt":  # Where `os.kill` would end the process.
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGINT)


def interrupt_after(go, seconds):
    with go:
        time.sleep(seconds)
        interrupt_self()
