"""An env in another virtualenv: in a worker, and behind an HTTP server, which this file also is."""

import json
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium
import numpy as np

from remoteobj import AsyncBatch, ProcessBackend, by_name
from remoteobj._timing import seconds_per_call

ENV = "CartPole-v1"
Timer = Callable[[float], float]


@contextmanager
def _virtualenv() -> Iterator[str]:
    """It has our packages, so that only the way to it is compared."""
    with TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        (packages,) = Path(folder).glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
        yield folder


@contextmanager
def in_workers(envs: int, is_elsewhere: bool) -> Iterator[Timer]:
    with _virtualenv() as folder:
        backend = ProcessBackend(python=folder if is_elsewhere else None)
        factories, actions = [by_name("gymnasium:make", ENV)] * envs, np.ones(envs, int)
        with AsyncBatch(factories, True, workers="auto", backend=backend) as batch:
            batch.reset(seed=0)
            yield partial(seconds_per_call, lambda: [*batch.step(actions)])


@contextmanager
def behind_http() -> Iterator[Timer]:
    """The lightest that HTTP gets: no framework, one connection, and one request for a step."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            with closing(HTTPConnection("127.0.0.1", int(server.stdout.readline()))) as line:

                def step() -> Any:
                    line.request("POST", "/step", json.dumps({"action": 1}).encode())
                    return np.array(json.load(line.getresponse())["obs"], np.float32)

                yield partial(seconds_per_call, step)
        finally:
            server.kill()


def _serve() -> None:
    env = gymnasium.wrappers.Autoreset[Any, Any](gymnasium.make(ENV))
    env.reset(seed=0)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            obs, *rest = env.step(request["action"])
            body = json.dumps({"obs": obs.tolist(), "rest": rest}).encode()
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve()
