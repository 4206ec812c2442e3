"""An env that holds a real MCP session, over pipes, from one reset to the next."""

import sys
from contextlib import AsyncExitStack

import mcp
import pytest

from remoteobj import AsyncBatch

pytestmark = pytest.mark.extended

SERVER = """
from mcp.server import MCPServer

server, moves = MCPServer("game", log_level="ERROR"), []

@server.tool()
def move(word: str) -> str:
    moves.append(word)
    return " ".join(moves)

server.run()
"""


class Tools:
    stack = None

    async def reset(self, seed=None):
        await self.close()
        self.stack = AsyncExitStack()
        server = mcp.StdioServerParameters(command=sys.executable, args=["-c", SERVER])
        pipes = await self.stack.enter_async_context(mcp.stdio_client(server))
        self.session = await self.stack.enter_async_context(mcp.ClientSession(*pipes))
        await self.session.initialize()
        return "", {}

    async def step(self, word):
        result = await self.session.call_tool("move", {"word": word})
        return result.content[0].text, 0.0, word == "quit", False, {}

    async def close(self):
        if self.stack:
            await self.stack.aclose()


@pytest.mark.timeout(180)
def test_sessions_last_an_episode(caplog):
    with AsyncBatch([Tools] * 2, "same_step", workers=1) as batch:
        batch.reset()
        assert batch.step(["north", "quit"]).obs == ("north", "")
        assert batch.step(["east", "west"]).obs == ("north east", "west")
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
