"""Finds the files that a path, folder, glob or URL stands for."""

import glob
import itertools
import json
import os.path
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from llmtrain.data.files import DataFile
from llmtrain.data.readers.formats import file_kind
from llmtrain.presets.errors import UserError
from llmtrain.presets.remote import limit_waits
from llmtrain.presets.retry import retried_at

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

NOT_DATA = re.compile(
    r"\..*|(readme|licen[cs]e)(\.txt|\.rst|\.md|\.markdown)?|(dataset_infos?|dataset_dict|features)\.json"
    r"|_(success|temporary|delta_log|metadata|common_metadata)",
    re.IGNORECASE,
)
COMPANION = re.compile(r".*\.ds\.(index|metadata|loss)|meta\.pkl")  # what datatrove and nanoGPT keep beside ids
MARKDOWN = re.compile(r"\.(md|markdown)(\.(gz|gzip|zst|zstd))?$", re.IGNORECASE)
RUNNING_TEXT = file_kind("any.txt")
ESCAPED = re.compile(r"\[([*?[])\]")  # a glob writes a literal *, ? or [ inside brackets
TFDS_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"

Info = dict[str, Any]  # what fsspec says of a file or folder


class Found(NamedTuple):
    """A data file that a path stands for."""

    file: DataFile
    identity: str  # the same for every name of a file, such as a link and its target
    relative: str  # the path below the folder that the user gave, or the base name if the user named the file
    kind: str | None  # see Format.kind; None if the format is unknown
    split: str | None = None  # according to the data set's own metadata
    missing: bool = False  # True if only the metadata lists it, which is an error only if its split is used


class Listing(NamedTuple):
    path: str
    files: list[Found]  # in sorted order
    declared_splits: dict[str, list[str]]  # of each TFDS or DatasetDict folder
    notes: list[str]


def list_path(path: str, markdown: bool) -> Listing:
    """Lists the data files of every split. Without `markdown`, a .md file is listed only if `path` names it."""
    from fsspec.core import url_to_fs

    limit_waits(path)
    try:
        fs, bare_path = url_to_fs(path)
        named = _info(fs, bare_path) or _info(fs, f"{bare_path}.bin")  # Megatron data is named without its ending
        if named and named["type"] != "directory":
            return Listing(path, [_named_file(fs, named)], {}, [])
        if named:
            walker = _Walker(fs, named["name"], markdown)
            matches = walker.visit(named)
        else:
            walker = _Walker(fs, _literal_prefix(bare_path), markdown)
            matches = walker.glob(bare_path)
        by_name = {found.file.name: found for found in matches}
    except UserError:
        raise
    except Exception as error:  # each file system has its own errors, for missing packages and credentials too
        raise UserError(f"Cannot list {path}: {str(error).strip() or type(error).__name__}") from error
    files, notes = _pass_over(path, _without_companions([by_name[name] for name in sorted(by_name)]))
    if skipped := sorted(walker.skipped_markdown):
        notes.append(f"Passed over in {path}, as Markdown: {describe(skipped)}. To use it, set data.text_rows=file.")
    if not files:
        raise UserError(" ".join([f"No data file at {path}. Give a file, a folder, a glob or a URL.", *notes]))
    if named:
        _require_one_kind(path, files)
    return Listing(path, files, walker.declared_splits, notes)


def describe(names: list[str]) -> str:
    """A count of files and an example, for a note."""
    return f"1 file ({names[0]})" if len(names) == 1 else f"{len(names):,} files (such as {names[0]})"


def relative_paths(files: list[Found]) -> list[str]:
    return [found.relative for found in files]


def _info(fs: "AbstractFileSystem", path: str) -> Info | None:
    try:
        return retried_at(path, lambda: fs.info(path))
    except OSError:
        return None


def _named_file(fs: "AbstractFileSystem", info: Info) -> Found:
    if info["name"].endswith(".idx"):
        info = _info(fs, info["name"].removesuffix("idx") + "bin") or info
    file = DataFile.listed(fs, info)
    identity = os.path.realpath(file.path) if file.is_local else file.name
    return Found(file, identity, file.basename, file_kind(file.basename))


def _literal_prefix(pattern: str) -> str:
    """The folders before a glob's first wildcard."""
    folders = pattern.split("/")[:-1]
    literal = itertools.takewhile(lambda name: not re.search(r"[*?[]", ESCAPED.sub("", name)), folders)
    return "".join(ESCAPED.sub(r"\1", name) + "/" for name in literal)


class _Walker:
    """Walks the folders below `root`. It lists each folder once, and makes no request for a data file."""

    def __init__(self, fs: "AbstractFileSystem", root: str, markdown: bool) -> None:
        self.fs = fs
        self.root = root.rstrip("/") + "/" if root else ""
        self.markdown = markdown
        self.declared_splits: dict[str, list[str]] = {}
        self.skipped_markdown: set[str] = set()
        self._listings: dict[str, dict[str, Info]] = {}
        self._real_folders: dict[str, str] = {}
        self._visited: set[str] = set()

    def glob(self, pattern: str) -> Iterator[Found]:
        matches = self.fs.glob(pattern, detail=True)
        arrow_folders = {posixpath.dirname(path) for path in matches if path.endswith(".arrow")}
        shards_by_folder = {folder: self._saved_shards(folder) for folder in arrow_folders}
        for path, info in matches.items():
            folder, name = posixpath.split(path)
            shards = shards_by_folder.get(folder)
            if shards is not None and name not in shards:
                continue
            # Only the names that wildcards matched are filtered, so the user can name a hidden folder.
            matched_names = path[len(self.root) :].split("/")
            if not any(self._skips(matched, path) for matched in matched_names):
                yield from self.visit(info)

    def visit(self, info: Info, parents: tuple[str, ...] = ()) -> Iterator[Found]:
        path = info["name"].rstrip("/")
        if path.endswith(".idx"):
            info = self._entry_at(path.removesuffix("idx") + "bin") or info
        info = self._follow_link(info)
        if info["type"] != "directory":
            yield self._found(info)
        elif path not in self._visited and not (info.get("islink") and _is_cycle(path, parents)):
            self._visited.add(path)
            yield from self._folder(path, (*parents, path))

    def _folder(self, folder: str, parents: tuple[str, ...]) -> Iterator[Found]:
        entries = self._list(folder)
        if (shards := self._saved_shards(folder)) is not None:
            yield from (self._named_in_metadata(f"{folder}/{name}") for name in shards)
        elif "dataset_dict.json" in entries:
            splits = [name for name in self._dataset_dict_splits(folder) if name in entries]
            self.declared_splits[folder] = splits
            for split in splits:
                yield from (found._replace(split=split) for found in self.visit(entries[split], parents))
        elif "dataset_info.json" in entries and (tfds := self._tfds_shards(folder)) is not None:
            self.declared_splits[folder] = list(tfds)
            for split, rows_by_name in tfds.items():
                for name, rows in rows_by_name.items():
                    found = self._named_in_metadata(f"{folder}/{name}")
                    yield found._replace(file=replace(found.file, known_rows=rows), split=split)
        elif "run.json" not in entries:  # a run folder has metrics that look like data
            for name, entry in entries.items():
                if not self._skips(name, entry["name"]):
                    yield from self.visit(entry, parents)

    def _skips(self, name: str, path: str) -> bool:
        if NOT_DATA.fullmatch(name):
            return True
        if not self.markdown and name.lower().endswith(".md"):
            self.skipped_markdown.add(path.removeprefix(self.root))
            return True
        return False

    def _list(self, folder: str) -> dict[str, Info]:
        if folder not in self._listings:
            by_path = {entry["name"].rstrip("/"): entry for entry in self.fs.ls(folder or "/", detail=True)}
            by_path.pop(folder, None)  # an object store may list a marker for the folder itself
            self._listings[folder] = {posixpath.basename(path): entry for path, entry in by_path.items()}
        return self._listings[folder]

    def _entry_at(self, path: str) -> Info | None:
        folder, name = posixpath.split(path)
        try:
            return self._list(folder).get(name)
        except FileNotFoundError:
            return None

    def _follow_link(self, info: Info) -> Info:
        """The info of a link's target, since a listing describes the link itself."""
        if not info.get("islink"):
            return info
        if (target := _info(self.fs, info["name"])) is None:
            raise UserError(f"{info['name']} is a link that leads to no file. Mend it or remove it.")
        return target

    def _found(self, info: Info) -> Found:
        file = DataFile.listed(self.fs, info)
        if not file.is_local:
            identity = file.name
        elif info.get("islink"):
            identity = os.path.realpath(file.path)
        else:
            folder, name = posixpath.split(file.path)
            if folder not in self._real_folders:
                self._real_folders[folder] = os.path.realpath(folder)
            identity = posixpath.join(self._real_folders[folder], name)
        return Found(file, identity, file.path.removeprefix(self.root), file_kind(file.basename))

    def _named_in_metadata(self, path: str) -> Found:
        """A file that the data set's metadata lists, and that may not exist."""
        info = self._entry_at(path)
        if info is None or (info.get("islink") and not self.fs.exists(path)):
            file = DataFile(self.fs.unstrip_protocol(path).removeprefix("file://"), 0, "", path, self.fs)
            return Found(file, file.name, path.removeprefix(self.root), file_kind(file.basename), missing=True)
        return self._found(self._follow_link(info))

    def _saved_shards(self, folder: str) -> list[str] | None:
        """The data files of a folder that Hugging Face's `save_to_disk` wrote, or None for any other folder.

        Such a folder may also hold cached results of `map`, which are not data.
        """
        entries = self._list(folder)
        if "state.json" not in entries or not any(name.endswith(".arrow") for name in entries):
            return None
        with _json_file(f"{folder}/state.json", self.fs) as state:
            return [str(entry["filename"]) for entry in state["_data_files"]] if "_data_files" in state else None

    def _dataset_dict_splits(self, folder: str) -> list[str]:
        with _json_file(f"{folder}/dataset_dict.json", self.fs) as metadata:
            return [str(name) for name in metadata["splits"]]

    def _tfds_shards(self, folder: str) -> dict[str, dict[str, int]] | None:
        """Row counts by split and file. None if dataset_info.json is Hugging Face's file of the same name."""
        with _json_file(f"{folder}/dataset_info.json", self.fs) as metadata:
            if not isinstance(metadata.get("splits"), list):
                return None
            return {split["name"]: _tfds_rows(metadata, split) for split in metadata["splits"]}


@contextmanager
def _json_file(path: str, fs: "AbstractFileSystem") -> Iterator[Any]:
    """Gives a JSON file's content, and reports the file as damaged if the caller finds it in an unexpected shape."""
    try:
        yield json.loads(fs.cat_file(path))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from None


def _tfds_rows(metadata: dict[str, Any], split: dict[str, Any]) -> dict[str, int]:
    lengths = [int(length) for length in split.get("shardLengths", [])]
    template = split.get("filepathTemplate", TFDS_TEMPLATE)
    fields = {"DATASET": metadata["name"], "SPLIT": split["name"], "FILEFORMAT": metadata.get("fileFormat", "tfrecord")}
    digits = max(5, len(str(len(lengths))))
    count = f"{len(lengths):0{digits}}"
    rows = {}
    for index, length in enumerate(lengths):
        shard = f"{index:0{digits}}"
        name = template.format(SHARD_INDEX=shard, NUM_SHARDS=count, SHARD_X_OF_Y=f"{shard}-of-{count}", **fields)
        rows[name] = length
    return rows


def _is_cycle(link: str, parents: tuple[str, ...]) -> bool:
    """Whether following a link to a folder would go round in a circle."""
    target = os.path.realpath(link)
    return any(os.path.commonpath([target, os.path.realpath(parent)]) == target for parent in parents)


def _without_companions(files: list[Found]) -> list[Found]:
    """Drops what other tools keep beside their token files."""
    paths = {found.file.path for found in files}

    def is_companion(file: DataFile) -> bool:
        if file.path.endswith(".csv.gz"):  # Dolma's list of documents
            return file.path.removesuffix("csv.gz") + "npy" in paths
        if file.basename == "input.txt":  # the text that nanoGPT tokenized
            return file.path.removesuffix("input.txt") + "train.bin" in paths
        return bool(COMPANION.fullmatch(file.basename))

    return [found for found in files if not is_companion(found.file)]


def _pass_over(path: str, files: list[Found]) -> tuple[list[Found], list[str]]:
    """Returns the files that are data, and notes for the user on those that are passed over."""
    kinds = {found.kind for found in files} - {None}
    if not kinds:
        return files, []  # open_reader will refuse them, with a list of the known formats
    # Markdown beside other data is documentation if its files are few or small. Otherwise it may be the data, and
    # the user has to pick one kind.
    markdown_sizes = [found.file.size for found in files if MARKDOWN.search(found.relative)]
    other_sizes = [found.file.size for found in files if found.kind not in (None, RUNNING_TEXT)]
    is_few_or_small = len(markdown_sizes) <= len(other_sizes) or sum(markdown_sizes) < sum(other_sizes)
    markdown_is_documentation = bool(other_sizes) and is_few_or_small
    data, unknown, documentation = [], [], []
    for found in files:
        if found.kind is None and found.split is None:
            unknown.append(found)
        elif markdown_is_documentation and MARKDOWN.search(found.relative):
            documentation.append(found)
        else:
            data.append(found)
    notes = []
    if documentation:
        described = describe(relative_paths(documentation))
        notes.append(
            f"Passed over in {path}, as Markdown beside data of another format: {described}. "
            f"To use Markdown, name it with a glob that ends in {_ending_glob(documentation)}."
        )
    if unknown:
        notes.append(f"Passed over in {path}, as of no known format: {describe(relative_paths(unknown))}.")
    return data, notes


def _require_one_kind(folder: str, files: list[Found]) -> None:
    by_kind: dict[str | None, list[Found]] = {}
    for found in files:
        by_kind.setdefault(found.kind, []).append(found)
    if len(by_kind) > 1:
        largest, second, *_ = sorted(by_kind.values(), key=lambda kind: -sum(found.file.size for found in kind))
        depth = "**/" if any("/" in found.relative for found in largest) else ""
        raise UserError(
            f"{folder} holds files of several kinds, such as {largest[0].relative} and {second[0].relative}. "
            f"Pick with a glob, such as '{glob.escape(folder).rstrip('/')}/{depth}{_ending_glob(largest)}'."
        )


def _ending_glob(files: list[Found]) -> str:
    """A glob for these files, such as `*.parquet`, or `*.jsonl*` if shard numbers or compression vary."""
    endings = {_ending(found.file.basename) for found in files}
    if len(endings) == 1:
        return f"*{endings.pop()}"
    format_ending, *_ = re.split(r"(?<=\w)[-.]", min(endings))  # ".jsonl" from ".jsonl.gz"
    return f"*{format_ending}*"


def _ending(name: str) -> str:
    """The shortest end of a name that tells its format."""
    ends = (name[dot:] for dot in reversed(range(len(name))) if name[dot] == ".")
    return next((end for end in ends if file_kind(end)), "")
