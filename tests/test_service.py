"""The example's service, under clients that crash it, hang it and leave."""

import asyncio
import io
import random
import socket
from collections import Counter

import httpx
import psutil
import pypdfium2
import pytest

from tests.support.processes import descendants, start_script

pytestmark = pytest.mark.extended

SERVER = """
    import os, socket, uvicorn
    from examples.upload_service import Parser, make_app
    from tests.support import objects

    class Fragile(Parser):
        def pages(self, data):
            getattr(objects, data[:99].partition(b" ")[0].decode("latin-1"), int)()
            return super().pages(data)

    listening = socket.socket(fileno=int(os.environ["FD"]))
    config = uvicorn.Config(make_app(Fragile, seconds=1), log_level="critical")
    __import__("logging").disable()
    uvicorn.Server(config).run([listening])
"""
STATUS = {"good": 200, "junk": 400, "segfault": 422, "hang": 422, "hang_holding_the_gil": 422}


def two_pages():
    document = pypdfium2.PdfDocument.new()
    document.new_page(100, 100), document.new_page(100, 100)
    document.save(output := io.BytesIO())
    return output.getvalue() + b"\n%" + b"x" * 200_000 + b"\n" + output.getvalue()[-64:]


async def load(port, seed):
    kinds = ["good"] * 150 + ["junk", "segfault", "leave"] * 14 + ["hang", "hang_holding_the_gil"]
    random.Random(seed).shuffle(kinds)
    outcomes, document = Counter(), two_pages()

    async def client():
        while kinds:
            kind = kinds.pop()
            if kind == "leave":
                _, writer = await asyncio.open_connection("127.0.0.1", port)
                head = b"POST /pages HTTP/1.1\r\nHost: a\r\nContent-Length: 200005\r\n\r\n"
                writer.write(head + b"hang " + bytes(200_000))
                await writer.drain(), await asyncio.sleep(0.05)
                writer.close()
                continue
            body = document if kind == "good" else f"{kind} ".encode() + document[9:]
            response = await http.post("/pages", content=body)
            assert kind != "good" or response.json() == ["", ""], response.text
            outcomes[kind, response.status_code] += 1

    url = f"http://127.0.0.1:{port}"
    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
        await asyncio.gather(*(client() for _ in range(16)))
    return outcomes


@pytest.mark.timeout(300)
def test_every_innocent_request_succeeds_and_memory_stays_flat(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        fd, port = listening.fileno(), listening.getsockname()[1]
        server = start_script(tmp_path, SERVER, env={"FD": str(fd)}, pass_fds=[fd])
    with server:
        try:
            sizes, process = [], psutil.Process(server.pid)
            for seed in range(4):
                assert {*asyncio.run(load(port, seed))} == {*STATUS.items()}
                sizes.append((process.memory_info().rss / 2**20, process.num_fds()))
            assert sizes[-1][0] < sizes[1][0] + 10 and sizes[-1][1] < sizes[1][1] + 20, sizes
            assert len(descendants(server.pid)) <= 5
        finally:
            server.terminate()
            print(*server.communicate(timeout=30))
