"""Which split each file belongs to, by the conventions of the Hugging Face hub."""

import posixpath
import re

from llmtrain.data.discovery import RUNNING_TEXT, Found, relative_paths

TRAIN, VALIDATION, TEST = "train", "validation", "test"
KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
SEPARATORS = re.compile(r"[-._ 0-9]+")
SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*", re.IGNORECASE)

Splits = dict[str | None, list[Found]]  # None holds the files of no split


def group_by_split(files: list[Found]) -> Splits:
    """Sorts files into splits, by the data set's metadata if it has any, and otherwise by name. Order is kept."""
    undeclared = [found for found in files if found.split is None]
    by_name = splits_of_paths(relative_paths(undeclared))
    # Text files are often named by their titles, so "test plan.md" among other notes is not test data.
    if None in by_name.values() and all(found.kind == RUNNING_TEXT for found in undeclared):
        by_name = {}
    splits: Splits = {}
    for found in files:
        splits.setdefault(found.split or by_name.get(found.relative), []).append(found)
    return splits


def splits_of_paths(paths: list[str]) -> dict[str, str | None]:
    """Sharded names such as data/train-00000-of-00003.parquet come first, then folder names, then file names."""
    by_shard_name = {path: _split_of_shard(path) for path in paths}
    shard_splits = set(by_shard_name.values())
    if None not in shard_splits or any(usual_name(split) == TRAIN for split in shard_splits if split):
        return by_shard_name

    by_folder = {path: _split_of_folders(path) for path in paths}
    by_file = {path: _split_of_name(posixpath.basename(path)) for path in paths}
    folder_splits = set(by_folder.values())
    if len(folder_splits) == 1 and None not in by_file.values():
        return by_file  # training_data/train.jsonl beside training_data/test.jsonl
    if TRAIN in folder_splits:
        # File names add only the splits that have no folder, such as val.jsonl beside train/.
        by_file = {path: None if split in folder_splits else split for path, split in by_file.items()}
    return {path: by_folder[path] or by_file[path] for path in paths}


def usual_name(split: str) -> str:
    """The standard name of a split, such as "validation" for "dev"."""
    return KEYWORDS.get(split.lower(), split.lower())


def find_split(wanted: str, splits: Splits) -> str | None:
    """The split of that name, or else one whose name means the same."""
    if wanted in splits:
        return wanted
    return next((name for name in splits if name and usual_name(name) == usual_name(wanted)), None)


def _split_of_shard(path: str) -> str | None:
    match = SHARDED.fullmatch(path)
    return match[1].lower() if match else None


def _split_of_folders(path: str) -> str | None:
    """The outermost folder that is named like a split decides."""
    *folders, _ = path.split("/")
    for folder in folders:
        if split := _split_of_name(folder):
            return split
    return None


def _split_of_name(name: str) -> str | None:
    """A name with the keywords of several splits, such as train_test_split, says nothing."""
    named = {KEYWORDS[word] for word in SEPARATORS.split(name.lower()) if word in KEYWORDS}
    return named.pop() if len(named) == 1 else None
