"""Who is asking, what they may do, and whether their browser was tricked into it."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from sa_outbox.admin import Grants

Verdict: TypeAlias = bool | Grants | None
Authorize: TypeAlias = Callable[[Request], Verdict | Awaitable[Verdict]]


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


async def ask(authorize: Authorize, request: Request) -> Grants | None:
    verdict: object = await run_in_threadpool(authorize, request)
    if inspect.isawaitable(verdict):
        verdict = await verdict
    if verdict is True:
        return Grants(admin=["**"])
    if verdict is False or verdict is None:
        return None
    if isinstance(verdict, Grants):
        return verdict
    # Something merely truthy, such as a redirect or an anonymous user, must not open the door.
    raise TypeError(f"authorize must return a bool or Grants, not {type(verdict).__name__}")


def refuse_forgery(request: Request) -> None:
    """Another site can make a browser send its cookies, but not these headers."""
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is not None:
        foreign = site != "same-origin"
    else:  # browsers leave that out over plain HTTP
        origin = headers.get("origin")
        foreign = origin is not None and origin.partition("://")[2] != headers.get("host")
    if foreign:
        raise HTTPException(403, "requests from other sites are refused")
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send JSON, with Content-Type: application/json")
