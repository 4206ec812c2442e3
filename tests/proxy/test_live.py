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
import typing
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from remoteobj import ChildProxy, ClosedError, WorkerDied
from tests.support.envs import cartpole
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


def test_results_are_copies_unless_that_would_lose_their_point(backend):
    with ChildProxy(Model, backend=backend()) as proxy:
        model = proxy.live
        assert model.fit(1).fit(2) is model
        model.history().append("lost")
        assert model.log == [1, 2] and type(model.history()) is list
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


@pytest.mark.parametrize("view", ["obj", "live"])
class TestAWorkerThatIsReplacedInsideABlock:
    def kill(self, proxy):
        pid = proxy.pid
        os.kill(pid, SIGKILL)
        assert eventually(lambda: "running" not in repr(proxy))

    def test_half_a_transaction_is_never_committed(self, tmp_path, view):
        with ChildProxy(lambda: sqlite3.connect(tmp_path / "db"), on_crash="restart") as proxy:
            db = getattr(proxy, view)
            db.execute("create table moves (kind)")
            with pytest.raises(ClosedError, match="replaced inside this `with`"), db:
                db.execute("insert into moves values ('debit')")
                self.kill(proxy)
                for execute in getattr(proxy, view).execute, partial(proxy.call, "execute"):
                    with pytest.raises(ClosedError):
                        execute("insert into moves values ('credit')")
                with ThreadPoolExecutor() as others:
                    assert others.submit(proxy.get_sync, "in_transaction").result() is False
            with db:
                assert db.execute("select * from moves").fetchall() == []

    def test_the_crash_itself_is_what_leaves_the_block(self, view):
        with ChildProxy(io.StringIO, on_crash="restart") as proxy:
            with pytest.raises(WorkerDied), getattr(proxy, view):
                proxy.apply_sync(kill_self)
            assert not proxy.get_sync("closed")

    def test_a_loop(self, view):
        with ChildProxy(lambda: [1, 2], on_crash="restart") as proxy:
            with pytest.raises(ClosedError, match="`for`"):
                for _ in getattr(proxy, view):
                    self.kill(proxy)
                    getattr(proxy, view).append(3)
            assert list(getattr(proxy, view)) == [1, 2]
            proxy.restart()
            assert len(getattr(proxy, view)) == 2


def test_obj_compares_and_warns_of_a_callable_that_is_a_copy(caplog):
    with ChildProxy(lambda: np.array([3, 1])) as array, ChildProxy(Model) as model:
        assert (array.obj != [3, 0]).tolist() == (array.obj < 2).tolist() == [False, True]
        assert list(reversed(array.obj)) == [1, 3] and array.obj != model.obj
        assert model.obj.Error is KeyError and not caplog.messages
        assert model.obj.Page().pid == model.obj.Page().pid == os.getpid() != model.live.Page().pid
    (message,) = caplog.messages
    assert "obj.Page" in message and "proxy.live" in message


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
