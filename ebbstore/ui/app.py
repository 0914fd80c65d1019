"""The routes. Pages ask again instead of holding a connection, of which a browser has only six."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files
from typing import TypeAlias

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from ebbstore import EbbstoreError, InvalidInput, LimitExceeded, NotFound, Store, ValueExpired
from ebbstore.report import page
from ebbstore.ui import pages, query, values
from ebbstore.ui.checking import Checker
from ebbstore.ui.guard import Guard

Reader: TypeAlias = Callable[[Store, Request, datetime], pages.Parts]

_STALE_SECONDS = 10  # ages and leases change without an event
_STATUSES = {NotFound: 404, ValueExpired: 410, InvalidInput: 400, LimitExceeded: 400}


def _asset(name: str, media_type: str) -> Route:
    content = files("ebbstore.ui").joinpath(name).read_bytes()
    return Route(f"/{name}", lambda request: Response(content, media_type=media_type))


def application(store: Store, checker: Checker, token: str) -> ASGIApp:
    render = partial(page.renderer("ebbstore.ui", query.url), name=page.name_of(store))

    def live(template: str, read: Reader, request: Request) -> Response:
        now = datetime.now(UTC)
        version = f'"{store.audit.position()}-{int(now.timestamp()) // _STALE_SECONDS}"'
        if request.headers.get("if-none-match") == version:
            return Response(status_code=304)
        html = render(f"{template}.html", now=now, version=version, **read(store, request, now))
        return HTMLResponse(html)

    def usage(request: Request) -> Response:
        """Not live, since it sums every call of its period."""
        parts = pages.usage(store, request, datetime.now(UTC))
        return HTMLResponse(render("usage.html", version="", **parts))

    def verify(request: Request) -> Response:
        if request.method == "POST":
            checker.start(datetime.now(UTC))
            return RedirectResponse(query.url("verify"), 303)
        return HTMLResponse(render("verify.html", version="", check=checker.last))

    def refuse(request: Request, error: Exception) -> Response:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
        return HTMLResponse(render("error.html", version="", error=str(error)), status)

    readers: list[Reader] = [pages.conversations, pages.conversation, pages.queue]
    readers += [pages.submission, pages.value]
    routes = [
        Route("/", partial(live, "overview", pages.overview)),
        *(Route(f"/{read.__name__}", partial(live, read.__name__, read)) for read in readers),
        Route("/usage", usage),
        Route("/verify", verify, methods=["GET", "POST"]),
        Route("/download", partial(values.send, store, as_picture=False)),
        Route("/picture", partial(values.send, store, as_picture=True)),
        Route("/chunks", partial(values.chunks, store)),
        _asset("live.js", "text/javascript"),
        _asset("icon.svg", "image/svg+xml"),
    ]
    mounted = [Mount(f"/{token}", routes=routes)]
    return Guard(Starlette(routes=mounted, exception_handlers={EbbstoreError: refuse}), token)
