"""`proxy.live` gives what the same code gives on a local object."""

import asyncio
import contextlib
import copy
import enum
import inspect
import io
import os
import pydoc
import sqlite3
import sys
import tempfile
import typing
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from remoteobj import ChildProxy, ClosedError, SerializationError, WorkerDied
from tests.support.envs import Echo, cartpole
from tests.support.objects import SIGKILL, kill_self
from tests.support.processes import eventually

pytestmark = pytest.mark.posix


class Colour(enum.Enum):
    RED = 1


class Page:
    def __init__(self):
        self.pid = os.getpid()

    @classmethod
    def blank(cls):
        return cls()


class Model:
    """Learns things."""

    Page, Error = Page, KeyError

    def __init__(self):
        self.cfg, self.queues, self.weights = SimpleNamespace(lr=1), {"a": [[]]}, np.arange(3.0)
        self.fixed = None, 1, np.float32(2), "a", b"b", Path("p"), Colour.RED, (1, (2,))
        self.log = []

    def fit(self, epochs: int, mode: "typing.Literal['a']" = "a", *, rate=0.5) -> "Model":
        """Fit the model."""
        self.log.append(epochs)
        return self

    def history(self):
        return self.log

    def epochs(self):
        yield from self.queues["a"]

    def is_own(self, other):
        return other is self or other is self.cfg

    def save(self, files):
        files["out"].write(b"saved")

    async def predict(self, number):
        await asyncio.sleep(0)
        return Page if number is None else 2 * number

    async def tokens(self):
        yield self.log

    @contextlib.asynccontextmanager
    async def session(self):
        try:
            yield self.log
        finally:
            self.log.append("left")


def test_reads_stay_with_the_object(make_proxy):
    model = make_proxy(Model).live
    model.cfg.lr = 5
    model.queues["a"][0].append(1)
    for queue in model.queues["a"]:
        queue.append(2)
    next(model.epochs()).append(3)
    model.weights[1:] += 1
    model.weights *= 2
    model.log += ["x"]
    assert (model.cfg.lr, model.queues, model.log) == (5, {"a": [[1, 2, 3]]}, ["x"])
    assert type(copy.deepcopy(model.queues)) is dict and np.asarray(model.weights).tolist() == [
        0,
        4,
        6,
    ]
    assert type(model.fixed) is tuple and model.fixed == Model().fixed and model.Error is KeyError
    del model.cfg.lr
    assert not hasattr(model.cfg, "lr")


def test_parts_and_instances_that_a_call_returns_stay_in_the_worker(backend):
    with ChildProxy(Model, backend=backend()) as proxy:
        model = proxy.live
        assert model.fit(1).fit(2) is model
        model.history().append("kept")
        assert model.log == [1, 2, "kept"]
        for page in model.Page(), model.Page.blank():
            page.number = 3
            assert type(page) is not Page and (page.pid, page.number) == (proxy.pid, 3)
        assert model.is_own(model) and model.is_own(model.cfg)


def test_operators_reach_the_object(make_proxy):
    model = make_proxy(Model).live
    weights, log = model.weights, model.fit(1).fit(2).log
    assert (weights + 1).tolist() == (1 + weights).tolist() == [1, 2, 3]
    assert (weights != 1).tolist() == [True, False, True] and weights @ weights == 5
    assert log < [1, 3] and [0] + log == [0, 1, 2] and list(reversed(log)) == [2, 1]  # noqa: RUF005
    assert (f"{log}", repr(log), f"{weights[2]:.1f}", len(log), 2 in log) == (
        "[1, 2]",
        "[1, 2]",
        "2.0",
        2,
        True,
    )
    assert not callable(log) and callable(model.Page) and dict(model.queues) == {"a": [[]]}
    for use in len, iter, abs:
        with pytest.raises(TypeError):
            use(model)
    with pytest.raises(TypeError, match="unhashable"):
        hash(log)


def test_methods_look_like_the_objects_own(make_proxy):
    model = make_proxy(Model).live
    assert (type(model).__name__, model.__doc__) == ("Model", "Learns things.")
    assert inspect.ismethod(model.fit) and model.fit.__self__ is model
    assert (model.fit.__name__, inspect.getdoc(model.fit)) == ("fit", "Fit the model.")
    assert inspect.signature(model.fit) == inspect.signature(Model().fit, eval_str=True)
    assert typing.get_type_hints(model.fit) == typing.get_type_hints(Model.fit)
    assert inspect.iscoroutinefunction(model.predict) and not inspect.iscoroutinefunction(model.fit)
    assert "fit(self, epochs: int" in pydoc.plaintext.document(type(model))
    assert {"fit", "predict"} <= dict(inspect.getmembers(model, inspect.ismethod)).keys()
    assert str(inspect.signature(model.Page.blank)) == "()"


def test_async_syntax(make_proxy):
    async def main():
        assert await asyncio.gather(model.predict(1), model.predict(2)) == [2, 4]
        async with model.session() as log:
            log.append("in")
        async for log in model.tokens():
            log.append("item")

    model = make_proxy(Model).live
    asyncio.run(main())
    assert model.log == ["in", "left", "item"]


def test_none_of_the_objects_code_is_imported(tmp_path, monkeypatch):
    (tmp_path / "only_there.py").write_text(
        "class Size: pass\nclass Parser:\n def parse(self, size: Size = Size()): return 1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with ChildProxy(lambda: __import__("only_there")) as module:
        parser = module.live.Parser()
        assert parser.parse(module.live.Size()) == 1 and "Size" in str(
            inspect.signature(parser.parse)
        )
    assert "only_there" not in sys.modules


@pytest.mark.not_on_ray("nothing can be lent there")
def test_an_open_file_is_lent_without_asking(make_proxy, tmp_path):
    model, buffer = make_proxy(Model).live, io.BytesIO()
    with open(tmp_path / "file", "wb") as file:
        for each in buffer, file:
            model.save({"out": each})
    assert buffer.getvalue() == (tmp_path / "file").read_bytes() == b"saved"


def test_a_batch_follows_an_envs_live(make_batch):
    batch = make_batch([cartpole] * 2)
    for handle in batch.envs:
        handle.live.unwrapped.gravity = 5.0
        obs, _ = handle.live.reset(seed=1)
    assert (batch.last.obs == obs).all() and batch.get("gravity") == [5.0, 5.0]


class TestAWorkerThatIsReplacedInsideABlock:
    def kill(self, proxy):
        pid = proxy.pid
        os.kill(pid, SIGKILL)
        assert eventually(lambda: "running" not in repr(proxy))

    def test_half_a_transaction_is_never_committed(self, tmp_path):
        with ChildProxy(lambda: sqlite3.connect(tmp_path / "db"), on_crash="restart") as proxy:
            db = proxy.live
            db.execute("create table moves (kind)")
            with pytest.raises(ClosedError, match="replaced inside this `with`"), db:
                db.execute("insert into moves values ('debit')")
                self.kill(proxy)
                for execute in proxy.live.execute, partial(proxy.call, "execute"):
                    with pytest.raises(ClosedError):
                        execute("insert into moves values ('credit')")
                with ThreadPoolExecutor() as others:
                    assert others.submit(proxy.get_sync, "in_transaction").result() is False
            with db:
                assert db.execute("select * from moves").fetchall() == []

    def test_the_crash_itself_is_what_leaves_the_block(self):
        with ChildProxy(io.StringIO, on_crash="restart") as proxy:
            with pytest.raises(WorkerDied), proxy.live:
                proxy.apply_sync(kill_self)
            assert not proxy.get_sync("closed")

    def test_a_loop(self):
        with ChildProxy(lambda: [1, 2], on_crash="restart") as proxy:
            with pytest.raises(ClosedError, match="`for`"):
                for _ in proxy.live:
                    self.kill(proxy)
                    proxy.live.append(3)
            assert list(proxy.live) == [1, 2]
            proxy.restart()
            assert len(proxy.live) == 2


def test_views_of_dicts_files_in_subclasses_and_shadowed_methods():
    def build():
        (model := Model()).history = 3
        return model

    with ChildProxy(build) as proxy:
        model = proxy.live
        for _, queue in model.queues.items():
            queue.append(1)
        model.save(OrderedDict(out=(buffer := io.BytesIO())))
        assert (model.queues, buffer.getvalue(), model.history) == ({"a": [[], 1]}, b"saved", 3)


def test_a_loop_over_a_part_is_a_block_only_until_it_ends():
    with ChildProxy(Model) as model, ChildProxy(lambda: io.StringIO("a")) as file:
        with pytest.raises(ClosedError, match="`for`"):
            for _ in model.live.queues:
                model.restart()
                model.live.fit(1)
        assert list(lines := file.live) == ["a"]
        file.restart()
        assert lines.read() == "a"


class Shelf:
    def __init__(self):
        self.books, self.log = ["Emma", "Ulysses"], []
        self.measure = partial(len, self.books)

    @property
    def first(self):
        return self.books[0]

    def add(self, title, *, twice=False):
        self.books += [title] * (1 + twice)

    def count(self):
        return len(self.books)

    def __len__(self):
        return len(self.books)

    def __getitem__(self, index):
        return self.books[index]

    def __setitem__(self, index, title):
        self.books[index] = title

    def __delitem__(self, index):
        del self.books[index]

    def __call__(self, *, word):
        return word.upper()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.log.append(kind)
        return kind is KeyError


def test_ordinary_syntax_reaches_the_object(make_proxy):
    proxy = make_proxy(Shelf)
    shelf = proxy.live
    shelf.add("Kim", twice=True)
    del shelf[-1]
    shelf[0] = "Ada"
    shelf.label = "novels"
    assert proxy.get_sync("books") == list(shelf) == ["Ada", "Ulysses", "Kim"]
    assert (len(shelf), shelf.count(), shelf.measure(), shelf.first) == (3, 3, 3, "Ada")
    assert "Kim" in shelf and "Emma" not in shelf and shelf[1:] == ["Ulysses", "Kim"]
    assert shelf(word="a") == "A" and {"add", "label"} <= set(dir(shelf))
    del shelf.label
    assert not hasattr(shelf, "label")
    with shelf as entered:
        entered.add("Tess")
        raise KeyError
    with pytest.raises(ValueError), shelf:
        raise ValueError
    assert (len(shelf), shelf.log) == (4, [KeyError, ValueError])
    shelf.add = 5
    assert shelf.add == 5
    assert repr(proxy) == f"<{type(proxy).__name__} of Shelf, pid {proxy.pid}: running>"
    proxy.close()
    assert repr(proxy).endswith(": closed>")


def test_what_the_object_lacks_is_its_own_error():
    with ChildProxy(object) as proxy:
        for use in (
            len,
            iter,
            lambda obj: obj(),
            lambda obj: obj[0],
            contextlib.ExitStack().enter_context,
        ):
            with pytest.raises(TypeError):
                use(proxy.live)
        assert proxy.live


def test_sqlite(make_proxy):
    db = make_proxy(lambda: sqlite3.connect(":memory:")).live
    with db:
        db.execute("create table t (n)")
        db.executemany("insert into t values (?)", [(1,), (2,), (3,)])
    with pytest.raises(ZeroDivisionError), db as same:
        same.execute("delete from t")
        raise ZeroDivisionError
    assert [row for row in db.execute("select n from t")] == [(1,), (2,), (3,)]  # noqa: C416
    cursor = db.execute("select n from t")
    for _ in cursor:
        break
    assert (next(cursor), cursor.fetchall(), cursor.description[0][0]) == ((2,), [(3,)], "n")
    with pytest.raises(sqlite3.OperationalError, match="no such table"):
        db.execute("select * from absent")


def test_what_pickles_but_gives_no_copy_stays_too(make_async, closing, tmp_path):
    class Handle:
        def __reduce__(self):
            return int, ("no number",)

        def __array__(self, dtype=None, copy=None):
            return np.empty((0, 3), "int16")

    class Reader(Echo):
        def open(self):
            self.file, self.handle = open(tmp_path / "text"), Handle()  # noqa: SIM115

        def close(self):
            self.file.close()

    (tmp_path / "text").write_text("a\nb\n")
    for proxy in closing(ChildProxy(Reader)), make_async([Reader]).envs[0]:
        reader = proxy.live
        reader.open()
        assert [reader.file.readline(), reader.file.readline()] == ["a\n", "b\n"]
        assert reader.handle == reader.handle != reader.file and reader == proxy.live
        assert (np.asarray(reader.handle).shape, np.asarray(reader.handle).dtype) == ((0, 3), "i2")


def test_a_temporary_file_outlasts_attempts_to_copy_it():
    with ChildProxy(lambda: [tempfile.NamedTemporaryFile("w+")]) as proxy:
        file = proxy.live[0]
        assert file.write("kept") == 4 and os.path.exists(file.name)
        with pytest.raises(SerializationError, match="NamedTemporaryFile"):
            proxy.call_sync("copy")
        assert os.path.exists(file.name)
    with tempfile.NamedTemporaryFile("w+") as ours:
        with pytest.raises(SerializationError, match="NamedTemporaryFile"):
            ChildProxy(lambda: ours.name)
        assert os.path.exists(ours.name)


@pytest.mark.parametrize("mode", ["w", "w+", "a+"])
def test_what_holds_an_open_file_stays_in_the_worker(tmp_path, mode):
    with ChildProxy(lambda: [{"log": open(tmp_path / "log", mode)}]) as proxy:
        proxy.live[0]["log"].write("kept")
    assert (tmp_path / "log").read_text() == "kept"


def test_every_kind_of_loop_is_over_before_a_restart():
    def exhaust(items):
        assert list(items) == [1, 2]

    def leave_early(items):
        for _ in items:
            break

    with ChildProxy(lambda: [1, 2]) as proxy:
        for loop, items in (exhaust, lambda: iter(proxy.live)), (leave_early, lambda: proxy.live):
            kept = items()
            loop(kept)
            proxy.restart()
            assert proxy.call_sync("copy") == [1, 2]


def test_an_attribute_hides_a_method_however_it_was_set(make_proxy):
    class Counter:
        def hide(self, name):
            setattr(self, name, 5)

        def twin(self):
            other = Counter()
            other.fourth = 6
            return other

        first = second = third = fourth = lambda self: 1

    proxy = make_proxy(Counter)
    counter = proxy.live
    plain_twin = counter.twin()
    counter.first = 3
    proxy.set_sync("second", 4)
    counter.hide("third")
    assert (counter.first, counter.second, counter.third, counter.fourth()) == (3, 4, 5, 1)
    assert (plain_twin.first(), plain_twin.fourth) == (1, 6)
    del counter.first
    assert counter.first() == 1


@pytest.mark.parametrize(
    "crash", [lambda module: module.abort(), lambda module: module.__dict__["abort"]()]
)
def test_look_ups_do_not_clear_the_count_of_restarts(crash):
    with ChildProxy(lambda: os, on_crash="restart", max_restarts=1) as proxy:
        for _ in range(3):
            with pytest.raises(WorkerDied):
                crash(proxy.live)
            assert proxy.live.getpid() == proxy.pid
        for _ in range(2):
            with pytest.raises(WorkerDied):
                crash(proxy.live)
        assert not proxy.alive


def test_a_modules_close_function_is_not_called(make_proxy, caplog):
    make_proxy(lambda: os).close()
    assert not caplog.records


class Account:
    def __init__(self):
        self.events = []

    async def pay(self, seconds):
        try:
            self.events.append("begun")
            await asyncio.sleep(seconds)
            self.events.append("paid")
            return self.events
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise

    def pay_through_wrapper(self, seconds):
        return self.pay(seconds)


@pytest.mark.not_on_ray("a command cannot be interrupted there")
@pytest.mark.parametrize("method", ["pay", "pay_through_wrapper"])
def test_cancelling_a_task_cancels_its_coroutine(make_proxy, method):
    async def main():
        assert await pay(0) is account.events
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(pay(1000), pay(1000)), 1)

    account = make_proxy(Account).live
    pay = getattr(account, method)
    asyncio.run(main())
    assert account.events[:4] == ["begun", "paid", "begun", "cancelled"]
    assert account.events.count("paid") == 1


def test_a_generator_keeps_its_return_value(make_proxy):
    def count():
        yield 1
        return "done"

    def delegate(items):
        yield (yield from items)

    assert list(delegate(make_proxy(count).live)) == [1, "done"]
