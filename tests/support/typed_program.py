"""A user's program, which mypy and pyright must accept, and which must then run."""

import asyncio
from typing import assert_type

import gymnasium
import numpy as np
from numpy.typing import NDArray

import remoteobj
from remoteobj import (
    AsyncBatch,
    Backend,
    ChildProxy,
    Future,
    LocalProxy,
    ProcessBackend,
    Proxy,
    ProxyPool,
    Ref,
    Step,
    Stream,
    by_name,
    lend,
)


class Model:
    size = 2

    def predict(self, text: str) -> float:
        return len(text)

    def words(self) -> list[str]:
        return ["a"]

    async def fetch(self) -> bytes:
        return b""


async def connect() -> Model:
    return Model()


def scaled(model: Model, by: int) -> list[int]:
    return [model.size * by]


def ask(model: Proxy[Model]) -> float:
    return model.live.predict("a")


def without_arguments(old: Proxy) -> Future:
    return old.call("words")


async def use_objects(backend: Backend) -> None:
    with ChildProxy(Model, backend=backend) as proxy, ChildProxy(connect) as connected:
        assert_type(proxy, ChildProxy[Model])
        assert_type(connected, ChildProxy[Model])
        assert_type(proxy.apply(lambda model: model.size).result(), int)
        assert_type(proxy.apply_sync(scaled, by=2), list[int])
        assert_type(await proxy.apply(scaled, 2), list[int])
        assert_type(proxy.apply_sync(Model.fetch), bytes)
        assert_type(ask(proxy.with_options(timeout=10)), float)
        assert_type(proxy.ref("words").result(), Ref)
        assert_type(proxy.stream("words"), Stream)
        assert without_arguments(proxy).result() == ["a"]
    assert_type(LocalProxy(lambda: Model()).live, Model)
    assert_type(lend(scaled)(Model(), 1), list[int])
    async with ProxyPool(Model, 2) as pool, pool.lease() as leased:
        assert_type(await leased.live.fetch(), bytes)
        assert ask(pool[0]) == 1


def use_envs(backend: Backend) -> None:
    env_fns = [lambda: gymnasium.make("CartPole-v1"), by_name("gymnasium:make", "CartPole-v1")]
    with AsyncBatch(env_fns, "same_step", backend=backend) as batch:
        batch.reset(seed=0)
        step = batch[[0, 1]].step([0, 1])
        assert_type(step, Step)
        assert_type(step.rewards, NDArray[np.float64])
        for flags in step.terminated, step.truncated, step.dones, step.crashed:
            assert_type(flags, NDArray[np.bool_])
        assert step.rewards.sum() == 2 and batch.stats().steps.tolist() == [1, 1]
        assert_type(batch.envs[0].hasattr_sync("gravity"), bool)


asyncio.run(use_objects(ProcessBackend()))
use_envs(ProcessBackend(workdir=True))
print(remoteobj.__version__.upper())
