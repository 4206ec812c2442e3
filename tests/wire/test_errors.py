"""Exceptions and pickling failures reach the right caller, and nothing else is harmed."""

import dataclasses
import logging
import sys
import threading
import traceback
from functools import partial

import pytest

from remoteobj import AsyncBatch, CallTimeout, ChildProxy, RemoteError, SerializationError
from tests.support.envs import ACTION, TIME, Echo, Scripted, echoes
from tests.support.objects import FailsToLoad, Thing, hang, raise_


class TwoArguments(Exception):
    def __init__(self, game, turn):
        super().__init__(f"{game} broke on turn {turn}")
        self.turn = turn


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


class Decorates(Exception):
    def __init__(self, text):
        super().__init__(f"Problem: {text}")


class SpeaksThroughLock(HoldsLock):
    def __str__(self):
        return f"held: {self.lock.locked()}"


@dataclasses.dataclass
class Structured(Exception):
    code: int


def printed(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.smoke
def test_an_exception_keeps_type_message_and_traceback(make_proxy):
    proxy = make_proxy(Thing)
    with pytest.raises(FileNotFoundError) as caught:
        proxy.call_sync("fail", FileNotFoundError(2, "gone", "a.z8"))
    assert str(caught.value) == "[Errno 2] gone: 'a.z8'"
    assert "in fail\n    raise error" in printed(caught.value)
    assert proxy.call_sync("echo", 1) == 1


@pytest.mark.shared_workers
@pytest.mark.contract
def test_an_env_error_names_the_env_and_keeps_the_other_results(make_batch):
    batch = make_batch(echoes())
    batch.reset()
    with pytest.raises(KeyError) as caught:
        batch.step([partial(raise_, KeyError("k")), 5, 5, partial(raise_, OSError("also"))])
    assert str(caught.value) == "'k'"
    for expected in "env 0 during step()", "in raise_", "env 3: OSError('also')":
        assert expected in printed(caught.value)
    assert batch.last.obs[:, ACTION].tolist() == [-1, 5, 5, -1]
    assert batch.step([6] * 4).obs[:, TIME].tolist() == [1, 2, 2, 1]


def test_a_failed_load_or_reset_asks_for_a_reset(make_batch):
    batch = make_batch(echoes(9, 9))
    batch.reset()
    with pytest.raises(FileNotFoundError, match="env 1 during load"):
        batch.load(["good", "missing"])
    with pytest.raises(Exception, match="env 1 during reset"):
        batch.reset(seed=[1, -1])
    with pytest.raises(RuntimeError, match="env 1 had no successful reset"):
        batch.step([0, 0])
    assert batch[0].step([0]).rewards.tolist() == [1]


def test_stop_iteration_stays_itself(make_batch):
    batch = make_batch(echoes(9))
    batch.reset()
    with pytest.raises(StopIteration):
        batch.step([partial(raise_, StopIteration())])


def test_awkward_exceptions_keep_their_type(make_proxy):
    proxy = make_proxy(Thing)
    for make in [
        lambda: TwoArguments("zork", 3),
        HoldsLock,
        lambda: Decorates("once"),
        lambda: Structured(4),
        lambda: UnicodeDecodeError("ascii", b"\xff", 0, 1, "bad"),
        lambda: ExceptionGroup("both", [KeyError(1), TwoArguments("zork", 2)]),
    ]:
        error = proxy.apply(lambda _, make=make: raise_(make())).exception()
        assert (type(error), str(error)) == (type(make()), str(make()))
    assert proxy.apply(lambda _: raise_(TwoArguments("zork", 3))).exception().turn == 3
    assert type(proxy.apply(lambda _: raise_(KeyError(threading.Lock()))).exception()) is KeyError


def test_an_exception_that_cannot_be_rebuilt_is_described(backend):
    with ChildProxy(Thing, backend=backend()) as proxy:
        with pytest.raises(RemoteError, match="SpeaksThroughLock: held: False") as caught:
            proxy.apply_sync(lambda _: raise_(SpeaksThroughLock()))
        assert "in raise_" in printed(caught.value)
        with pytest.raises(RemoteError, match="KeyboardInterrupt"):
            proxy.apply_sync(lambda _: raise_(KeyboardInterrupt()))


@pytest.mark.shared_workers
@pytest.mark.contract
def test_system_exit_ends_neither_side(make_batch):
    batch = make_batch(echoes(9, 9))
    with pytest.raises(RemoteError, match="SystemExit: 3"):
        batch.apply(lambda _: sys.exit(3))
    assert batch.get("id") == [0, 1]


def test_pickling_failures_fail_one_command(backend):
    with ChildProxy(Thing, backend=backend()) as proxy:
        proxy.call("add", 1)
        failures = {
            r"pickle the arguments of add\(\)": proxy.call("add", threading.Lock()),
            r"unpickle the arguments of add\(\)": proxy.call("add", FailsToLoad(int)),
            r"unpickle the arguments of echo\(\)": proxy.call("echo", FailsToLoad(sys.exit)),
        }
        proxy.apply(lambda obj: setattr(obj, "value", threading.Lock()))
        failures[r"pickle the result of get\(value\)"] = proxy.get("value")
        proxy.apply(lambda obj: setattr(obj, "value", FailsToLoad(int)))
        failures[r"unpickle the result of get\(value\)"] = proxy.get("value")
        for message, future in failures.items():
            with pytest.raises(SerializationError, match=f"not {message}"):
                future.result()
        assert proxy.call_sync("add", 2) == 2


@pytest.mark.contract
def test_pickling_failures_in_a_batch(make_async):
    batch = make_async(echoes())
    batch[1].apply(lambda env: setattr(env, "value", threading.Lock()))
    batch[2].apply(lambda env: setattr(env, "level", FailsToLoad(int)))
    for command, message in [
        (lambda: batch.get("value"), r"(?s)get\(value\).*env 1"),
        (lambda: batch.get("level"), r"(?s)get\(level\).*env 2"),
        (lambda: batch.call("add", threading.Lock()), r"add\(\)"),
        (lambda: batch.call("add", FailsToLoad(int)), r"add\(\)"),
        (lambda: batch.envs[0].call("add", threading.Lock()).result(), r"add\(\)"),
    ]:
        with pytest.raises(SerializationError, match=message):
            command()
    assert batch.get("items") == [[]] * 4


@pytest.mark.shared_workers
def test_an_unpicklable_info_fails_only_its_env(make_async):
    class Leaky(Scripted):
        def step(self, action):
            return action, 0.0, False, False, {"lock": threading.Lock()} if action == 1 else {}

    batch = make_async([Leaky] * 4)
    batch.reset(options={"obs": -1})
    with pytest.raises(SerializationError, match="env 1"):
        batch.step(range(4))
    assert batch.last.obs.tolist() == [0, -1, 2, 3]


@pytest.mark.shared_workers
@pytest.mark.contract
def test_an_action_that_cannot_be_unpickled_fails_as_such(make_async):
    batch = make_async(echoes())
    batch.reset()
    with pytest.raises(SerializationError, match=r"step\(\)"):
        batch.step([0, 0, 0, FailsToLoad(int)])
    assert batch.step([1] * 4).obs[:, ACTION].tolist() == [1] * 4


@pytest.mark.shared_workers
@pytest.mark.contract
def test_a_factory_error_is_raised_and_siblings_are_closed(make_batch, tmp_path):
    def late_failure():
        while len(list(tmp_path.glob("built*"))) < 2:
            pass
        raise TwoArguments("zork", 0)

    def sibling(index):
        (tmp_path / f"built{index}").touch()
        return Echo(log=tmp_path / "log")

    with pytest.raises(TwoArguments, match="building env 2"):
        make_batch([partial(sibling, 0), partial(sibling, 1), late_failure])
    assert (tmp_path / "log").read_text() == "closed\n" * 2


def test_a_factory_error_does_not_wait_for_one_that_hangs(backend):
    with pytest.raises(ZeroDivisionError):
        AsyncBatch([hang, lambda: 1 / 0], backend=backend())


def test_a_factory_that_hangs_times_out(backend):
    with pytest.raises(CallTimeout, match="did not finish start-up.*start_timeout"):
        AsyncBatch([hang, hang], backend=backend(start_timeout=1))


def test_an_unpicklable_factory_is_explained():
    lock = threading.Lock()
    with pytest.raises(SerializationError, match="pickle the factory"):
        ChildProxy(lambda: lock)


def test_an_uncollected_failure_is_logged_on_close(make_proxy, caplog):
    with make_proxy(Thing) as proxy:
        proxy.call("fail", KeyError("collected")).exception()
        proxy.call("fail", KeyError("forgotten"))
        proxy.call("echo")
    (record,) = (record for record in caplog.records if record.name == "remoteobj")
    assert record.levelno == logging.ERROR and "fail()" in record.message
    assert "KeyError: 'forgotten'" in record.message


def test_a_failed_step_that_was_discarded_is_logged(make_batch, caplog):
    with make_batch(echoes(9)) as batch:
        batch.reset()
        batch.send([partial(raise_, KeyError("discarded"))])
        batch.reset()
    assert "KeyError: 'discarded'" in caplog.text


@pytest.mark.shared_workers
def test_an_env_that_fails_to_close_stops_no_other(make_batch, tmp_path):
    class Stubborn(Echo):
        def close(self):
            raise OSError("will not close")

    batch = make_batch([Stubborn, *echoes(9, 9, log=tmp_path / "log"), Stubborn])
    with pytest.raises(OSError, match="will not close"):
        batch.close()
    assert (tmp_path / "log").read_text() == "closed\n" * 2


def test_a_factory_error_logs_nothing_else(make_batch, caplog):
    with pytest.raises(ZeroDivisionError):
        make_batch([lambda: 1 / 0])
    assert not [record for record in caplog.records if record.name == "remoteobj"]


def test_a_traceback_shows_the_source_of_a_function_sent_by_value(make_proxy):
    error = make_proxy(Thing).apply(lambda _: {}["a telling line"]).exception()
    assert 'lambda _: {}["a telling line"]' in printed(error)


def test_a_reward_that_is_no_number_names_its_env(make_batch):
    batch = make_batch([Scripted] * 2)
    batch.reset(options={"obs": 0})
    with pytest.raises(TypeError, match="(?s)reward must be a number, not 'x'.*env 1"):
        batch.step([{"obs": 1, "reward": 2.0}, {"obs": 1, "reward": "x"}])
    assert batch.last.rewards.tolist() == [2, 0]


def test_an_exception_that_is_falsy_is_still_raised(make_batch):
    class Empty(Exception):
        def __len__(self):
            return 0

    with pytest.raises(Empty):
        make_batch(echoes(9)).apply(lambda _: raise_(Empty()))


class Slotted(Exception):
    __slots__ = "lock", "square"


def raise_with_fields(_, kind):
    if kind is AttributeError:
        return Thing().missing
    error = kind("bad move")
    if kind is Slotted:
        error.square, error.lock = "e4", threading.Lock()
    elif kind is SyntaxError:
        error.lineno, error.offset, error.text = 3, 2, "e5"
    else:
        error.errno = 28
    raise error


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Slotted, {"square": "e4"}),
        (SyntaxError, {"lineno": 3, "offset": 2, "text": "e5", "msg": "bad move"}),
        (OSError, {"errno": 28}),
        (AttributeError, {"name": "missing"}),
    ],
)
def test_fields_outside_an_exceptions_dict_arrive(make_proxy, kind, fields):
    with pytest.raises(kind) as caught:
        make_proxy(list).apply_sync(raise_with_fields, kind)
    assert {name: getattr(caught.value, name) for name in fields} == fields
