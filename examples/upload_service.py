"""A web service that reads uploaded PDFs in a pool, so that no upload can harm another.

python examples/upload_service.py 8000
curl --data-binary @paper.pdf http://127.0.0.1:8000/pages
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import pypdfium2
import uvicorn
from fastapi import FastAPI, HTTPException, Request

from remoteobj import CallTimeout, ProxyPool, WorkerDied


class Parser:
    """PDFium is native code, which a bad file may crash or hang."""

    def pages(self, data: bytes) -> list[str]:
        with pypdfium2.PdfDocument(data) as document:
            return [page.get_textpage().get_text_range() for page in document]


def make_app(parser: Callable[[], Parser] = Parser, seconds: float = 10) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with ProxyPool(
            parser,
            size=4,
            soft_timeout=seconds,  # Interrupts Python code, and keeps the worker.
            timeout=2 * seconds,  # Kills a worker that is stuck in native code.
            on_crash="restart",
            max_restarts=None,  # However many bad files come in a row.
            cancel_with_task=True,
        ) as pool:
            yield {"pool": pool}

    app = FastAPI(lifespan=lifespan)

    @app.post("/pages")
    async def pages(request: Request) -> list[str]:
        parsing = asyncio.ensure_future(request.state.pool.call("pages", await request.body()))
        # After the body, the only thing left to receive is the news that the client has gone.
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: parsing.cancel())
        try:
            await asyncio.wait([parsing])
            if parsing.cancelled():
                raise HTTPException(499, "you have left")
            return parsing.result()  # type: ignore[no-any-return]
        except pypdfium2.PdfiumError as error:
            raise HTTPException(400, str(error)) from None
        except WorkerDied:
            raise HTTPException(422, "this file crashed the parser") from None
        except CallTimeout:
            raise HTTPException(422, "this file took too long") from None
        finally:
            leaving.cancel()

    return app


if __name__ == "__main__":
    uvicorn.run(make_app(), host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000)
