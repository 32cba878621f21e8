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
    for is_my_turn in (hosts.is_first, not hosts.is_first):
        # Working counts as much as waiting, or the watchdog would blame a long download for holding up the others.
        hosts.progress += is_my_turn
        if is_my_turn:
            result = work()
        hub.answers.update(hosts.from_first(hub.answers))
        hosts.progress += not is_my_turn
    return result


def download_tokenizer(hosts: Hosts, config: Config) -> None:
    def download() -> object:
        name = config.data.tokenizer or "bytes"
        return name != "bytes" and hub.is_on_hub(name) and tokenizer_for(config)[1].files

    if hosts.count > 1:
        first_host_first(hosts, download)


def download_weights(hosts: Hosts, source: str | None) -> None:
    """Every host calls it, whatever its `source` is. Each file gets a turn, and so a time limit, of its own."""
    if hosts.count == 1:
        return
    from llmtrain.models.huggingface.reader import shard_index

    files = hub.ModelFiles(source) if source and hub.is_on_hub(source) else None

    def download(filename: str) -> object:
        return files and files.path(filename)

    shards = first_host_first(hosts, lambda: shard_index(files) if files else None) or {}
    for filename in hosts.from_first(sorted(set(shards.values()))):
        first_host_first(hosts, partial(download, filename))
