"""Host 0 goes to the Hugging Face hub first, so that a job has one commit and a shared cache is filled once."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from llmtrain.presets import hub
from llmtrain.presets.schema import Config
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.store.tokenizer_copy import tokenizer_for

Result = TypeVar("Result")


def first_host_first(hosts: Hosts, work: Callable[[], Result]) -> Result:
    """Host 0 does `work`, and then the others do, knowing all that the hub has told it."""
    # Working counts as progress as much as waiting, or the watchdog would blame a long download for holding up the job.
    for is_my_turn in (hosts.is_first, not hosts.is_first):
        if is_my_turn:
            hosts.progress += 1
            result = work()
        hub.answers.update(hosts.from_first(hub.answers))
        if not is_my_turn:
            hosts.progress += 1
    return result


def download_tokenizer(hosts: Hosts, config: Config) -> None:
    def download() -> dict[str, bytes]:
        name = config.data.tokenizer or "bytes"
        if name == "bytes" or not hub.is_on_hub(name):
            return {}
        _, tokenizer = tokenizer_for(config)
        return tokenizer.files

    if hosts.count > 1:
        first_host_first(hosts, download)


def download_weights(hosts: Hosts, source: str | None) -> None:
    """Every host must call this, whatever its `source`. Files are fetched in turn, each with its own time limit."""
    if hosts.count == 1:
        return
    from llmtrain.models.huggingface.reader import shard_index

    files = hub.ModelFiles(source) if source and hub.is_on_hub(source) else None

    def download(filename: str) -> None:
        if files:
            files.path(filename)

    shards = first_host_first(hosts, lambda: shard_index(files) if files else None) or {}
    for filename in hosts.from_first(sorted(set(shards.values()))):
        first_host_first(hosts, partial(download, filename))
