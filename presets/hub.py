"""The files of a Hugging Face model, in a folder or on the hub. All of a hub model's files come from one commit."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from llmtrain.presets.errors import StoreUnavailable, UserError
from llmtrain.presets.paths import local_path

if TYPE_CHECKING:
    from etils import epath

AnyPath: TypeAlias = "Path | epath.Path"  # on a local disk or in a bucket

DEFAULT_REVISION = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")
USUAL_FILES = ("config.json", "tokenizer.json")  # downloading either one reveals the commit

# The hub's answers, kept so that a job asks only once. Host 0 passes them on to the other hosts.
# "NAME@REVISION" maps to its commit, and "NAME@COMMIT/FILE" maps to None if there is no such file.
answers: dict[str, str | None] = {}


class HubError(UserError):
    """The hub could not say whether it has a file."""


class HubUnavailable(HubError, StoreUnavailable):
    """The hub is overloaded, or has stopped answering."""


class HubName(NamedTuple):
    """Users write NAME or NAME@REVISION. Records add the commit: NAME@COMMIT, or NAME@REVISION@COMMIT."""

    repository: str
    revision: str
    commit: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName":
        repository, *parts = text.split("@")
        commit = parts.pop() if parts and COMMIT.fullmatch(parts[-1]) else None
        return cls(repository, "@".join(parts) or DEFAULT_REVISION, commit)

    def __str__(self) -> str:
        revision = None if self.revision == DEFAULT_REVISION else self.revision
        return "@".join(filter(None, [self.repository, revision, self.commit]))

    def pinned(self) -> "HubName":
        """This name with its commit. If the hub cannot be reached, the revision's last known commit is used."""
        if not self.commit and str(self) not in answers:
            answers[str(self)] = _find_commit(self)
        return self._replace(commit=self.commit or answers[str(self)])


class ModelFiles:
    def __init__(self, name: str, folder: "AnyPath | None" = None) -> None:
        """`name` is a folder or a model on the hub, unless a `folder` on any file system is given."""
        if folder is None and (local := local_path(name)).exists():
            folder = local if local.is_dir() else local.parent
        self.folder, self._on_hub = folder, HubName.parse(name)
        self.name = self._on_hub.repository if folder is None else name

    def path(self, filename: str) -> "AnyPath | None":
        """The file's path, or None if the model has no such file. A hub file is downloaded to the hub's cache."""
        if Path(filename).name != filename:  # an index of shards may not point out of the model's folder
            return None
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).exists() else None
        from huggingface_hub import try_to_load_from_cache

        model = self._on_hub.pinned()
        if (key := f"{model.repository}@{model.commit}/{filename}") in answers:
            return None
        try:
            cached = try_to_load_from_cache(model.repository, filename, revision=model.commit)
        except ValueError as error:
            raise _refusal(model, filename, error) from None
        if cached is not None:  # a path, or the mark of an earlier download that found no such file
            return Path(cached) if isinstance(cached, str) else None
        if not (path := _download(model, filename)):
            answers[key] = None
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        """The file's JSON object, which is empty if the model has no such file."""
        path = self.path(filename)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{path} is not a JSON object: {error}") from None


def is_on_hub(name: str) -> bool:
    return "://" not in name and not (path := local_path(name)).is_absolute() and not path.exists()


def model_location(name: str, known: str | None = None) -> str:
    """The location to record for a model: a folder's absolute path, or a hub model's name with its commit.

    `known` is the location that was recorded earlier. The `name` that led to it gives it again, even if the folder is
    gone, the branch has moved or the hub is down.
    """
    path = local_path(name).absolute()
    if path.exists() or str(path) == known:
        return str(path)
    given, before = HubName.parse(name), HubName.parse(known or "")
    if known and given in (before, before._replace(commit=None)):
        return known
    model = given.pinned()
    is_same_commit = (model.repository, model.commit) == (before.repository, before.commit)
    return known if known and is_same_commit else str(model)


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _find_commit(model: HubName) -> str:
    failure = HubError(f"{model} is neither a path nor a model on the Hugging Face hub. Check the name and revision.")
    try:
        for filename in USUAL_FILES:
            if path := _download(model, filename):
                return path.parent.name
    except HubError as error:
        failure = error
    from huggingface_hub import constants

    last_seen = Path(constants.HF_HUB_CACHE, f"models--{model.repository.replace('/', '--')}", "refs", model.revision)
    commit = last_seen.read_text(errors="replace") if last_seen.is_file() else ""
    if not COMMIT.fullmatch(commit):
        raise failure
    return commit


def _download(model: HubName, filename: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model.repository, filename, revision=model.commit or model.revision))
    except errors.RevisionNotFoundError:
        raise HubError(
            f"{model.repository} has no branch, tag or commit {model.commit or model.revision} on the Hugging Face "
            "hub. Correct what follows the @, or leave it out."
        ) from None
    except (OSError, ValueError, errors.HTTPError) as error:
        if getattr(error, "errno", None):  # the cache's disk is at fault
            raise
        if isinstance(error, errors.EntryNotFoundError) and _status(error) == 404:
            return None
        raise _refusal(model, filename, error) from None


def _refusal(model: HubName, filename: str, error: Exception) -> HubError:
    from huggingface_hub import errors

    status, cause = _status(error), error.__cause__ or error
    # If the hub gave no answer, the name may be a mistyped path, unless its commit is already known.
    was_cut_off = model.commit and not status and isinstance(cause, errors.HTTPError)
    if was_cut_off or status == 429 or status >= 500:
        return HubUnavailable(
            f"The Hugging Face hub did not give {filename} of {model} ({status or type(cause).__name__}). "
            "Run the command again later; the files that have arrived are kept."
        )
    return HubError(
        f"{model} is not a path, and the Hugging Face hub did not give its {filename} "
        f"({type(error).__name__}). Check the name and the connection; a gated model needs HF_TOKEN."
    )


def _status(error: Exception) -> int:
    """The HTTP status of the hub's answer, or 0 if it gave none. The client wraps the errors that it does not know."""
    for each in (error, error.__cause__):
        if response := getattr(each, "response", None):
            return response.status_code
    return 0
