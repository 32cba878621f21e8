"""Reaches a checkpoint's files through TensorStore, on a disk or in a bucket, whatever their path is called."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tensorstore as ts

from llmtrain.presets.errors import StoreUnavailable, causes, describe
from llmtrain.presets.retry import Result, retried

CONTEXT = {
    "file_io_concurrency": {"limit": 128},
    "cache_pool#index": {"total_bytes_limit": 10**8},
    # By default a bucket that is down is asked for a quarter of an hour. `retried_in_store` adds further attempts.
    "gcs_request_retries": {"max_retries": 1, "initial_delay": "0.25s"},
}
SILENT_SECONDS = 5  # TensorStore reads these before its first request. By default it waits for ever.
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(SILENT_SECONDS))
os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", str(SILENT_SECONDS))


def retried_in_store(work: Callable[[], Result]) -> Result:
    """Retries `work`, except after a timeout: TensorStore has then already asked the bucket twice."""

    def attempt() -> Result:
        try:
            return work()
        except ValueError as error:
            if "Timeout was reached" in str(error):
                raise StoreUnavailable from error
            raise

    return retried(attempt)


def url_of(folder: Path) -> str:
    """The folder's URL for TensorStore. It is quoted, so that any name is taken literally."""
    if _in_bucket(folder):
        return f"gs://{quote(str(folder).removeprefix('gs://'))}/"
    path = folder.resolve()
    # TensorStore takes a backslash for a slash, and refuses a name that is not UTF-8 or ends like its lock files.
    refused = [each for each in path.parents if re.search(r"[\\\ud800-\udfff]|\.__lock$", each.name)]
    if refused:
        path = _link_to(refused[0]) / path.relative_to(refused[0])
    return f"{path.as_uri()}/"


@cache
def _link_to(folder: Path) -> Path:
    link = Path(tempfile.mkdtemp(prefix="llmtrain-")) / "link"
    link.symlink_to(folder)
    atexit.register(shutil.rmtree, link.parent, ignore_errors=True)
    return link


def files_in(folder: Path) -> ts.KvStore:
    return ts.KvStore.open(url_of(folder), context=ts.Context(CONTEXT)).result()


def results(futures: list[Any]) -> list[Any]:
    """Waits for all of TensorStore's `futures`. If one fails, the rest are cancelled."""
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def objects_in(folder: Path) -> list[str]:
    """The names of all that lies below a folder in a bucket."""
    import fsspec

    prefix = f"{folder}/".removeprefix("gs://")
    return [name.removeprefix(prefix) for name in fsspec.filesystem("gs").find(prefix) if name.startswith(prefix)]


def delete_folder(folder: Path) -> None:
    if _in_bucket(folder):  # there, `rmtree` takes the path for a pattern, and may delete another run's files
        files = files_in(folder)
        results([files.write(name, None) for name in objects_in(folder)])
    elif folder.is_symlink():  # the checkpoint that it points to is not this run's to delete
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def _in_bucket(path: Path) -> bool:
    return str(path).startswith("gs://")


def reason(error: BaseException) -> str:
    """The cause of an error, short enough to put in a message."""
    root = causes(error)[-1]
    if not isinstance(root, ValueError):
        return describe(error)
    # TensorStore's messages are a status, a chain of steps with their paths, the cause, and its source locations.
    text = re.sub(r'"[^"]*/[^"]*"|gs://\S*[^:\s]|\[(source|tensorstore|[a-z_]+=).*', "", str(root), flags=re.DOTALL)
    text = re.sub(r"Error (opening|reading|writing)[^:]*: |All \d+ retry attempts failed: ", "", text)
    return " ".join(text.split())[:300].replace(": :", ":").rstrip(".")
