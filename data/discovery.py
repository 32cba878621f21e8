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
from typing import Any, NamedTuple

from llmtrain.data.files import DataFile
from llmtrain.data.readers.formats import reader_name
from llmtrain.presets.errors import UserError
from llmtrain.presets.remote import limit_waits
from llmtrain.presets.retry import retried_at

NOT_DATA = re.compile(
    r"\..*|(readme|licen[cs]e)(\.txt|\.rst|\.md|\.markdown)?|(dataset_infos?|dataset_dict|features)\.json"
    r"|_(success|temporary|delta_log|metadata|common_metadata)",
    re.IGNORECASE,
)
COMPANION = re.compile(r".*\.ds\.(index|metadata|loss)|meta\.pkl")  # of datatrove and nanoGPT
MARKDOWN = re.compile(r"\.(md|markdown)(\.(gz|gzip|zst|zstd))?$", re.IGNORECASE)
RUNNING_TEXT = reader_name("any.txt")
ESCAPED = re.compile(r"\[([*?[])\]")  # how a glob spells a wildcard's character
TFDS_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"

Info = dict[str, Any]  # what fsspec says of a file or folder


class Found(NamedTuple):
    file: DataFile
    identity: str  # the same for every name of a file
    relative: str  # the path below what the user spelt out; the base name of a file that was named outright
    kind: str | None  # the reader that its name calls for
    split: str | None = None  # according to the data set's own metadata
    missing: bool = False  # in the metadata only, which is no fault unless its split is used


class Listing(NamedTuple):
    path: str
    files: list[Found]  # in sorted order
    declared_splits: dict[str, list[str]]  # of each TFDS or DatasetDict folder
    notes: list[str]


def list_path(path: str, markdown: bool) -> Listing:
    """The data files of every split. Without `markdown`, .md files count only if named outright."""
    from fsspec.core import url_to_fs

    limit_waits(path)
    try:
        fs, bare_path = url_to_fs(path)
        named = _info(fs, bare_path) or _info(fs, f"{bare_path}.bin")
        if named and named["type"] != "directory":
            return Listing(path, [_named_file(fs, named)], {}, [])
        walk = _Walk(fs, named["name"] if named else _spelt_out(bare_path), markdown)
        by_name = {found.file.name: found for found in (walk.visit(named) if named else walk.glob(bare_path))}
    except UserError:
        raise
    except Exception as error:  # each file system has its own errors, for missing packages and credentials too
        raise UserError(f"Cannot list {path}: {str(error).strip() or type(error).__name__}") from error
    files, notes = _pass_over(path, _without_companions([by_name[name] for name in sorted(by_name)]))
    if skipped := sorted(walk.skipped_markdown):
        notes.append(f"Passed over in {path}, as Markdown: {describe(skipped)}. To use it, set data.text_rows=file.")
    if not files:
        raise UserError(" ".join([f"No data file at {path}. Give a file, a folder, a glob or a URL.", *notes]))
    if named:
        _require_one_kind(path, files)
    return Listing(path, files, walk.declared_splits, notes)


def describe(names: list[str]) -> str:
    """A count of files and an example, for a note."""
    return f"1 file ({names[0]})" if len(names) == 1 else f"{len(names):,} files (such as {names[0]})"


def relative_paths(files: list[Found]) -> list[str]:
    return [found.relative for found in files]


def _info(fs: Any, path: str) -> Info | None:
    try:
        return retried_at(path, lambda: fs.info(path))
    except OSError:
        return None


def _named_file(fs: Any, info: Info) -> Found:
    if info["name"].endswith(".idx"):
        info = _info(fs, info["name"].removesuffix("idx") + "bin") or info
    file = DataFile.listed(fs, info)
    identity = os.path.realpath(file.path) if file.is_local else file.name
    return Found(file, identity, file.basename, reader_name(file.basename))


def _spelt_out(pattern: str) -> str:
    """The folders before a glob's first wildcard."""
    folders = pattern.split("/")[:-1]
    literal = itertools.takewhile(lambda name: not re.search(r"[*?[]", ESCAPED.sub("", name)), folders)
    return "".join(ESCAPED.sub(r"\1", name) + "/" for name in literal)


class _Walk:
    """Goes through the folders below `root`, with one listing for each and no request for a file."""

    def __init__(self, fs: Any, root: str, markdown: bool) -> None:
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
        saved = {folder: self._saved_shards(folder) for folder in arrow_folders}
        for path, info in matches.items():
            folder, name = posixpath.split(path)
            if (shards := saved.get(folder)) is not None and name not in shards:
                continue
            # Only what the wildcards matched is filtered; a hidden folder that the user spelt out is meant.
            if not any(self._skips(part, path) for part in path[len(self.root) :].split("/")):
                yield from self.visit(info)

    def visit(self, info: Info, parents: tuple[str, ...] = ()) -> Iterator[Found]:
        path = info["name"].rstrip("/")
        if path.endswith(".idx"):
            info = self._listed(path.removesuffix("idx") + "bin") or info
        info = self._followed(info)
        if info["type"] != "directory":
            yield self._found(info)
        elif path not in self._visited and not (info.get("islink") and _leads_back(path, parents)):
            self._visited.add(path)
            yield from self._folder(path, (*parents, path))

    def _folder(self, folder: str, parents: tuple[str, ...]) -> Iterator[Found]:
        entries = self._list(folder)
        if (shards := self._saved_shards(folder)) is not None:
            yield from (self._promised(f"{folder}/{name}") for name in shards)
        elif "dataset_dict.json" in entries:
            splits = [name for name in self._dataset_dict_splits(folder) if name in entries]
            self.declared_splits[folder] = splits
            for split in splits:
                yield from (found._replace(split=split) for found in self.visit(entries[split], parents))
        elif "dataset_info.json" in entries and (tfds := self._tfds_shards(folder)) is not None:
            self.declared_splits[folder] = list(tfds)
            for split, rows_by_name in tfds.items():
                for name, rows in rows_by_name.items():
                    found = self._promised(f"{folder}/{name}")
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

    def _listed(self, path: str) -> Info | None:
        folder, name = posixpath.split(path)
        try:
            return self._list(folder).get(name)
        except FileNotFoundError:
            return None

    def _followed(self, info: Info) -> Info:
        """A listing describes a link and not its target."""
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
        return Found(file, identity, file.path.removeprefix(self.root), reader_name(file.basename))

    def _promised(self, path: str) -> Found:
        """A file that metadata names."""
        info = self._listed(path)
        if info is None or (info.get("islink") and not self.fs.exists(path)):
            file = DataFile(self.fs.unstrip_protocol(path).removeprefix("file://"), 0, "", path, self.fs)
            return Found(file, file.name, path.removeprefix(self.root), reader_name(file.basename), missing=True)
        return self._found(self._followed(info))

    def _saved_shards(self, folder: str) -> list[str] | None:
        """None unless `save_to_disk` wrote the folder, which may hold cached results of `map` as well."""
        entries = self._list(folder)
        if "state.json" not in entries or not any(name.endswith(".arrow") for name in entries):
            return None
        with _reading(f"{folder}/state.json", self.fs) as state:
            return [str(entry["filename"]) for entry in state["_data_files"]] if "_data_files" in state else None

    def _dataset_dict_splits(self, folder: str) -> list[str]:
        with _reading(f"{folder}/dataset_dict.json", self.fs) as metadata:
            return [str(name) for name in metadata["splits"]]

    def _tfds_shards(self, folder: str) -> dict[str, dict[str, int]] | None:
        """Row counts by split and file. None for the dataset_info.json of Hugging Face, which uses the same name."""
        with _reading(f"{folder}/dataset_info.json", self.fs) as metadata:
            if not isinstance(metadata.get("splits"), list):
                return None
            return {split["name"]: _tfds_rows(metadata, split) for split in metadata["splits"]}


@contextmanager
def _reading(path: str, fs: Any) -> Iterator[Any]:
    """Gives a JSON file's content, and blames the file if that is not of the expected shape."""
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
        rows[template.format(SHARD_INDEX=shard, NUM_SHARDS=count, SHARD_X_OF_Y=f"{shard}-of-{count}", **fields)] = (
            length
        )
    return rows


def _leads_back(link: str, parents: tuple[str, ...]) -> bool:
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
    """The files that are data, and notes on the others."""
    kinds = {found.kind for found in files} - {None}
    if not kinds:
        return files, []  # opening them says which formats are known
    # A data set's cards are few or small. Many notes beside a stray table are data of two kinds, for the user to pick.
    markdown = [found.file.size for found in files if MARKDOWN.search(found.relative)]
    others = [found.file.size for found in files if found.kind not in (None, RUNNING_TEXT)]
    is_beside_data = bool(others) and (len(markdown) <= len(others) or sum(markdown) < sum(others))
    data, unknown, cards = [], [], []
    for found in files:
        if found.kind is None and found.split is None:
            unknown.append(found)
        elif is_beside_data and MARKDOWN.search(found.relative):
            cards.append(found)
        else:
            data.append(found)
    notes = []
    if cards:
        notes.append(
            f"Passed over in {path}, as Markdown beside data of another format: {describe(relative_paths(cards))}. "
            f"To use Markdown, name it with a glob that ends in {_ending_glob(cards)}."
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
    """`*.parquet`, or `*.jsonl*` where shard numbers or compression make the endings differ."""
    endings = {_ending(found.file.basename) for found in files}
    if len(endings) == 1:
        return f"*{endings.pop()}"
    return "*" + re.split(r"(?<=\w)[-.]", min(endings))[0] + "*"


def _ending(name: str) -> str:
    """The shortest end of a name that tells its format."""
    ends = (name[dot:] for dot in reversed(range(len(name))) if name[dot] == ".")
    return next((end for end in ends if reader_name(end)), "")
