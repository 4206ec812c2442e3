import os

import numpy as np

from remoteobj.compat.gymnasium import AsyncVectorEnv, ChildEnv
from remoteobj.compat.textworld import AsyncBatchEnv
from tests.support.compare import assert_same
from tests.support.envs import PlainText, cartpole


def test_the_drop_ins_take_it(closing):
    ours, plain = (closing(AsyncVectorEnv([cartpole] * 3, use_caller=u)) for u in (True, False))
    assert_same(ours.reset(seed=0), plain.reset(seed=0))
    for _ in range(20):
        assert_same(ours.step(np.ones(3, int)), plain.step(np.ones(3, int)))
    text = AsyncBatchEnv([PlainText] * 2, use_caller=True)
    pids = [env.pid for env in (ours._batch.envs[0], text.envs[0])]
    text.shutdown()
    assert [*pids, closing(ChildEnv(cartpole, use_caller=True)).proxy.pid] == [os.getpid()] * 3
