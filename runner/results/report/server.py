"""`report --serve`: the page and its updates, and nothing else. No request names a file."""

import asyncio
import getpass
import secrets
import shlex
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from runner.errors import RunnerError
from runner.results.report.page import render
from runner.results.report.updates import Updates

_LOOPBACK = "127.0.0.1"
_LONGEST_WAIT = 1.0
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = error.strerror.partition(" (")[0] if error.strerror else error
        raise RunnerError(f"Port {port} cannot be used: {cause}.\n  Leave out --port to get a free one.") from None


def _application(updates: Updates, token: str) -> Starlette:
    """The runs are looked at only while a page asks. Every user of a machine can reach loopback, hence the token."""
    turn = asyncio.Lock()

    async def catch_up(request: Request) -> bool:
        if not secrets.compare_digest(request.path_params["token"].encode(errors="replace"), token.encode()):
            return False
        async with turn:
            if not updates.following.seconds_to_wait:
                await run_in_threadpool(updates.look)
        return True

    def refusal() -> Response:
        return Response("Open the whole address that `report --serve` has printed.", 404, _HEADERS, "text/plain")

    async def page(request: Request) -> Response:
        return Response(render(updates.data), 200, _HEADERS, "text/html") if await catch_up(request) else refusal()

    async def update(request: Request) -> Response:
        version = request.path_params["version"]
        if version == updates.version:
            await asyncio.sleep(min(updates.following.seconds_to_wait + 0.01, _LONGEST_WAIT))
        if not await catch_up(request):
            return refusal()
        async with turn:
            if version == updates.version:
                return Response(None, 204, _HEADERS)
            return Response(updates.after(version), 200, _HEADERS, "application/json")

    return Starlette(
        routes=[Route("/{token}/", page), Route("/{token}/after/{version:int}", update)],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["localhost", _LOOPBACK])],
        exception_handlers={404: lambda request, error: refusal()},
    )


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # A container's user may have no name.
        return socket.gethostname()


def serve(updates: Updates, listening: socket.socket) -> None:
    port, token = listening.getsockname()[1], secrets.token_urlsafe(16)
    config = uvicorn.Config(
        _application(updates, token), log_config=None, log_level="error", lifespan="off", ws="none", proxy_headers=False
    )
    print(
        f"The report is at http://{_LOOPBACK}:{port}/{token}/",
        "To open that address on another machine, first run this there:",
        f"  ssh -N -L {port}:{_LOOPBACK}:{port} {shlex.quote(_login())}",
        "Ctrl-C stops the server.",
        sep="\n",
        flush=True,
    )
    uvicorn.Server(config).run([listening])
