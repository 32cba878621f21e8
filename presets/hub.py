"""The files of a Hugging Face model, in a folder or on the hub."""

import json
from typing import Any

from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import local_path


class HubError(UserError):
    """The hub could not say whether it has a file."""


class ModelFiles:
    def __init__(self, name: str, folder: Any = None) -> None:
        """`name` is a folder or a model on the hub, unless a `folder` on any file system is given."""
        self.name = name
        if folder is None and (local := local_path(name)).exists():
            folder = local if local.is_dir() else local.parent
        self.folder = folder

    def path(self, filename: str) -> Any:
        """None if the model has no such file. One on the hub is downloaded to the hub client's cache."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).exists() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            return local_path(hf_hub_download(self.name, filename))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            # Offline, an earlier download may have found that the model lacks this file.
            if isinstance(error, OSError) and not isinstance(try_to_load_from_cache(self.name, filename), str | None):
                return None
            raise HubError(
                f"{self.name} is not a path, and the Hugging Face hub did not give its {filename} "
                f"({type(error).__name__}). Check the name and the connection; a gated model needs HF_TOKEN."
            ) from None

    def read_json(self, filename: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.path(filename)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{path} is not a JSON object: {error}") from None


def model_location(name: str, known: str | None = None) -> str:
    """A folder's absolute path, so that it holds from any working folder, even if that `known` one is gone."""
    path = local_path(name).absolute()
    return str(path) if path.exists() or str(path) == known else name


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
