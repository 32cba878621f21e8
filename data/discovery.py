"""Finds the files that a path, folder, glob or URL stands for."""

import json
import os.path
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llmtrain.data.files import DataFile
from llmtrain.data.readers.formats import reader_name
from llmtrain.presets.errors import UserError, suggest

NOT_DATA = re.compile(
    r"\..*|.*\.md|(readme|licen[cs]e)(\.txt|\.rst)?|(dataset_infos?|features)\.json"
    r"|_(success|temporary|delta_log|metadata|common_metadata)",
    re.IGNORECASE,
)
TFDS_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class NoSuchSplit(UserError):
    pass


def identity(file: DataFile) -> str:
    """The same for every name of a file."""
    return os.path.realpath(file.path) if file.is_local else file.name


def find_files(pattern: str, split: str) -> list[DataFile]:
    """In sorted order. A TFDS directory gives the files of `split`."""
    from fsspec.core import url_to_fs

    try:
        fs, path = url_to_fs(pattern)
        if named := next((name for name in (path, f"{path}.bin") if fs.exists(name)), None):
            matches = [fs.info(named)]
        else:
            # Only what the wildcards matched is filtered; a hidden folder that the user spelt out is meant.
            spelt_out = re.split(r"[*?[]", path)[0].rfind("/") + 1
            matches = [info for name, info in fs.glob(path, detail=True).items() if _may_be_data(name[spelt_out:])]
        files = {file.name: file for info in matches for file in _files_at(fs, info, split)}
    except UserError:
        raise
    except Exception as error:  # each file system has its own errors, for missing packages and credentials too
        raise UserError(f"Cannot list {pattern}: {str(error).strip() or type(error).__name__}") from None
    if not files:
        raise UserError(f"No data file at {pattern}. Give a file, a folder, a glob or a URL.")
    by_kind = {reader_name(file.basename): file for file in files.values()}
    if len(by_kind) > 1 and named:
        first, second, *_ = sorted(file.basename for file in by_kind.values())
        raise UserError(f"{pattern} holds files of several kinds, such as {first} and {second}. Pick with a glob.")
    return [files[name] for name in sorted(files)]


def _may_be_data(names: str) -> bool:
    return not any(map(NOT_DATA.fullmatch, names.split("/")))


def _files_at(fs: Any, info: dict[str, Any], split: str) -> Iterator[DataFile]:
    path = info["name"]
    if info.get("islink"):
        info = fs.info(path)
    if info["type"] != "directory":
        partner = path.removesuffix("idx") + "bin"
        yield DataFile.at(fs, partner if path.endswith(".idx") and fs.exists(partner) else path)
        return
    entries = {posixpath.basename(entry["name"].rstrip("/")): entry for entry in fs.ls(path, detail=True)}
    if "dataset_info.json" in entries and (shards := _tfds_shards(fs, path, split)) is not None:
        yield from shards
    elif "run.json" not in entries:  # a run folder has metrics that look like data
        for name, entry in entries.items():
            if _may_be_data(name) and entry["name"].rstrip("/") != path.rstrip("/"):
                yield from _files_at(fs, entry, split)


def _tfds_shards(fs: Any, folder: str, split: str) -> list[DataFile] | None:
    """None if the folder's dataset_info.json is that of Hugging Face, which uses the same name."""
    try:
        info = json.loads(fs.cat_file(f"{folder}/dataset_info.json"))
        if not isinstance(info.get("splits"), list):
            return None
        splits = {entry["name"]: entry for entry in info["splits"]}
        if split not in splits:
            raise NoSuchSplit(
                f"{folder} has no split {split!r}; set data.split or data.eval_split. {suggest(split, splits)}"
            )
        lengths = [int(length) for length in splits[split].get("shardLengths", [])]
        template = splits[split].get("filepathTemplate", TFDS_TEMPLATE)
        fields = {"DATASET": info["name"], "SPLIT": split, "FILEFORMAT": info.get("fileFormat", "tfrecord")}
        digits = max(5, len(str(len(lengths))))
        names = [
            template.format(
                SHARD_INDEX=(shard := f"{index:0{digits}}"),
                NUM_SHARDS=(count := f"{len(lengths):0{digits}}"),
                SHARD_X_OF_Y=f"{shard}-of-{count}",
                **fields,
            )
            for index in range(len(lengths))
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{folder}/dataset_info.json is damaged ({error}). Copy it again.") from None
    return [
        replace(DataFile.at(fs, f"{folder}/{name}"), known_rows=rows) for name, rows in zip(names, lengths, strict=True)
    ]
