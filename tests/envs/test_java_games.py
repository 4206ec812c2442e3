"""TextWorldExpress and ScienceWorld, whose envs each start a Java server."""

import ipaddress
import pickle

import psutil
import pytest
from scienceworld import ScienceWorldEnv
from textworld_express import TextWorldExpressEnv

from remoteobj import AsyncBatch, Episodes
from tests.support.processes import eventually, is_gone

pytestmark = [
    pytest.mark.extended,
    pytest.mark.timeout(180),
    pytest.mark.filterwarnings("ignore:env 0 cannot take a seed"),  # ScienceWorld takes none.
]


def listens_only_on_loopback(process):
    sockets = [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    addresses = [ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in sockets]
    return bool(addresses) and all(address.is_loopback for address in addresses)


@pytest.mark.parametrize(
    ("make_env", "game", "command"),
    [
        (TextWorldExpressEnv, ("cookingworld", "numLocations=1"), "take cookbook"),
        (ScienceWorldEnv, ("boil", 0, "easy"), "teleport to kitchen"),
    ],
    ids=["express", "science"],
)
def test_an_episode_resumes_on_a_new_server(make_env, game, command):
    with AsyncBatch([make_env]) as batch:
        worker = psutil.Process(batch.envs[0].pid)
        (server,) = worker.children()
        assert listens_only_on_loopback(server) and listens_only_on_loopback(worker)

        episodes = Episodes(batch, games=[game], seed=0)
        start = episodes.reset()
        episodes.step([command])
        state = pickle.dumps(episodes.state_dict())
        expected = episodes.step(["look around"])
        assert expected.obs != start.obs
    assert eventually(lambda: is_gone(server.pid))

    with AsyncBatch([make_env]) as batch:
        episodes = Episodes(batch, games=[game], seed=0)
        episodes.load_state_dict(pickle.loads(state))
        assert episodes.step(["look around"]).obs == expected.obs
