"""Gives fsspec's remote file systems the time limits and retries of retry.py.

Left alone, gcsfs waits a minute for a silent server and tries six times, and the HTTP client waits five minutes.
"""

import asyncio
import functools
import inspect
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from llmtrain.presets import retry

if TYPE_CHECKING:
    from aiohttp import ClientTimeout


def limit_waits(url: str) -> None:
    """Call this before the file system of `url` is made. It keeps what the user has set in fsspec's configuration."""
    from fsspec.config import conf

    protocols = {part.partition("://")[0] for part in url.split("::") if "://" in part}
    with suppress(ImportError):  # fsspec names the missing package
        if protocols & {"gs", "gcs"}:
            conf.setdefault("gs", {}).setdefault("requests_timeout", _silence_limit())
            _replace_gcsfs_retries()
        if protocols & {"http", "https"}:
            conf.setdefault("http", {}).setdefault("client_kwargs", {}).setdefault("timeout", _silence_limit())


def _silence_limit() -> "ClientTimeout":
    """Limits how long a server may stay silent, but not the whole request, since a large one may be slow."""
    from aiohttp import ClientTimeout

    return ClientTimeout(sock_connect=retry.REQUEST_SECONDS, sock_read=retry.REQUEST_SECONDS)


@functools.cache
def _replace_gcsfs_retries() -> None:
    """Patches the method that every request passes through, as gcsfs has no setting for its retries.

    The requests of etils and Orbax pass through it too.
    """
    from gcsfs.core import GCSFileSystem
    from gcsfs.retry import is_retriable

    request_once = inspect.unwrap(GCSFileSystem._request)

    async def request(self: GCSFileSystem, method: str, path: str, *names: str, **options: Any) -> Any:
        pauses_left = retry.pauses()
        while True:
            try:
                return await request_once(self, method, path, *names, **options)
            except Exception as error:
                # An expired token is worth another request, but not a restart.
                pause = next(pauses_left, None) if retry.may_pass(error) or is_retriable(error) else None
                if pause is None and retry.may_pass(error):
                    where = f"gs://{'/'.join(names)}" if names else unquote(path.partition("?")[0])
                    raise retry.unavailable(where, error) from error
                if pause is None:
                    raise
            await asyncio.sleep(pause)

    GCSFileSystem._request = request
