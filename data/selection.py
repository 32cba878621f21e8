"""From the `data` settings to the files to train and validate on. No data file is opened."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from llmtrain.data.discovery import Found, Listing, describe, list_path, relative_paths
from llmtrain.data.files import DataFile
from llmtrain.data.splits import TEST, TRAIN, VALIDATION, Splits, find_split, group_by_split, usual_name
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import SYNTHETIC, DataConfig

HELD_OUT_NAME = re.compile(r"(?<![a-z])(validation|valid|val|test|dev)(?![a-z])", re.IGNORECASE)


class SourceFiles(NamedTuple):
    name: str  # short, and distinct within its list
    files: list[DataFile]
    column: str
    weight: float = 1.0


class Selection(NamedTuple):
    train: list[SourceFiles]  # empty for the built-in text and for random tokens
    validation: list[SourceFiles]
    notes: tuple[str, ...]


class _Choice(NamedTuple):
    """The files that one path gives to training, or to validation."""

    path: str
    files: list[Found]
    split: str | None = None  # None if the files were not picked as a split


def select_files(config: DataConfig) -> Selection:
    paths = () if config.path == SYNTHETIC else config.paths
    markdown = config.text_rows == "file"
    listings = {path: list_path(path, markdown) for path in dict.fromkeys((*paths, *config.eval_paths))}
    if config.find_splits:
        splits = {path: group_by_split(listing.files) for path, listing in listings.items()}
        train, validation = _choose_by_split(config, paths, splits)
    else:
        splits = {path: _declared_splits(listing) for path, listing in listings.items()}
        train, validation = _choose_by_metadata(config, paths, listings)
    for choice in (*train, *validation):
        _require_present(choice)

    held_out = {found.identity for choice in validation for found in choice.files}
    train_sources, notes = _train_sources(config, train, held_out)
    used = held_out | {found.identity for choice in train for found in choice.files}
    notes += [_validation_note(config, choice) for choice in validation if choice.split]
    for path in splits:
        notes += _left_out_notes(config, path, splits[path], used)
    for listing in listings.values():
        notes += listing.notes
    return Selection(train_sources, _validation_sources(config, validation), tuple(dict.fromkeys(notes)))


def _choose_by_split(
    config: DataConfig, paths: Sequence[str], splits: dict[str, Splits]
) -> tuple[list[_Choice], list[_Choice]]:
    """Returns the choices for training and for validation, when names of files and folders may define splits.

    Validation data comes from data.eval_path if that is set, and otherwise from the training paths.
    """
    train = [_training_split(path, splits[path], config.split) for path in paths]
    if usual_name(config.split) != TRAIN and not any(choice.split for choice in train):
        raise _no_split_anywhere("data.split", config.split, paths, splits)
    wanted = config.eval_split or VALIDATION
    if config.eval_paths:
        return train, [_eval_path_split(path, splits[path], wanted) for path in config.eval_paths]

    validation = []
    for choice in train:
        name = find_split(wanted, splits[choice.path])
        if name is None or (name == choice.split and not config.eval_split):
            validation.append(_Choice(choice.path, []))
        else:
            validation.append(_Choice(choice.path, splits[choice.path][name], name))
    if config.eval_split and not any(choice.files for choice in validation):
        raise _no_split_anywhere("data.eval_split", wanted, paths, splits)
    return train, validation


def _training_split(path: str, splits: Splits, wanted: str) -> _Choice:
    if name := find_split(wanted, splits):
        return _checked_split(path, splits, name)
    if None in splits and (usual_name(wanted) == TRAIN or len(splits) == 1):
        return _Choice(path, splits[None])
    if len(splits) == 1 and usual_name(wanted) == TRAIN:
        return _Choice(path, _only_split(splits), next(iter(splits)))
    error = _no_such_split("data.split", wanted, path, splits)
    if any(found.split for files in splits.values() for found in files) or usual_name(wanted) != TRAIN:
        raise error
    raise UserError(f"{error} To train on every file, set data.find_splits=false.")


def _eval_path_split(path: str, splits: Splits, wanted: str) -> _Choice:
    if len(splits) == 1:
        return _Choice(path, _only_split(splits))
    if name := find_split(wanted, splits):
        return _checked_split(path, splits, name)
    error = _no_such_split("data.eval_split", wanted, path, splits)
    if None in splits:
        raise UserError(f"{error} To validate on every file, set data.find_splits=false.")
    raise error


def _checked_split(path: str, splits: Splits, name: str) -> _Choice:
    """The split called `name`, unless most of the data is in no split.

    That check keeps a name such as dog-training.jsonl from putting most of a folder out of use.
    """
    sizes = {split: sum(found.file.size for found in files) for split, files in splits.items()}
    if 2 * sizes.get(None, 0) > sum(sizes.values()):
        raise UserError(
            f"{splits[name][0].relative} is named like the {name} split, but most of {path} is in no split: "
            f"{describe(relative_paths(splits[None]))}. To use every file, set data.find_splits=false. "
            "To use that split alone, name its files."
        )
    return _Choice(path, splits[name], name)


def _only_split(splits: Splits) -> list[Found]:
    (files,) = splits.values()
    return files


def _choose_by_metadata(
    config: DataConfig, paths: Sequence[str], listings: dict[str, Listing]
) -> tuple[list[_Choice], list[_Choice]]:
    """Returns the choices for training and for validation with data.find_splits=false: only metadata defines splits.

    Runs in format version 1 resume by these rules, so they must not change.
    """
    train = [_declared_split("data.split", config.split, listings[path]) for path in paths]
    wanted = config.eval_split or VALIDATION
    if config.eval_paths:
        validation = [_declared_split("data.eval_split", wanted, listings[path]) for path in config.eval_paths]
    else:
        validation = []
        for choice in train:
            listing = listings[choice.path]
            has_split = all(wanted in names for names in listing.declared_splits.values())
            if choice.split and (has_split or config.eval_split):
                validation.append(_declared_split("data.eval_split", wanted, listing))
            else:
                validation.append(_Choice(choice.path, []))
    split_is_unused = config.split != TRAIN and not any(choice.split for choice in train)
    validates_on_a_split = any(found.split for choice in validation for found in choice.files)
    if split_is_unused or (config.eval_split and not validates_on_a_split):
        raise UserError(
            "With data.find_splits=false, data.split and data.eval_split apply to TFDS and DatasetDict folders only. "
            "Set data.find_splits=true, or pick the files with a glob."
        )
    return train, validation


def _declared_splits(listing: Listing) -> Splits:
    splits: Splits = {}
    for found in listing.files:
        splits.setdefault(found.split, []).append(found)
    return splits


def _declared_split(setting: str, wanted: str, listing: Listing) -> _Choice:
    for folder, names in listing.declared_splits.items():
        if wanted not in names:
            raise _no_such_split(setting, wanted, folder, names)
    files = [found for found in listing.files if found.split in (None, wanted)]
    if not files:
        raise UserError(f"The {wanted} split of {listing.path} has no files. Set {setting} to another split.")
    return _Choice(listing.path, files, files[0].split)


def _no_such_split(setting: str, wanted: str, path: str, names: Iterable[str | None]) -> UserError:
    listed = ", ".join(sorted(filter(None, names)))
    return UserError(f"{path} has no split {wanted!r}. Set {setting} to one that it has: {listed}.")


def _no_split_anywhere(setting: str, wanted: str, paths: Sequence[str], splits: dict[str, Splits]) -> UserError:
    for path in paths:
        if any(splits[path]):
            return _no_such_split(setting, wanted, path, splits[path])
    return UserError(f"{setting} is {wanted!r}, but data.path has no splits. Leave {setting} out.")


def _require_present(choice: _Choice) -> None:
    for found in choice.files:
        if found.missing:
            raise UserError(f"{found.file.name} is missing, though its data set's metadata lists it. Copy it again.")


def _train_sources(
    config: DataConfig, choices: list[_Choice], held_out: set[str]
) -> tuple[list[SourceFiles], list[str]]:
    """Returns the training sources without the `held_out` files, and notes on any overlap with validation."""
    if not choices:
        return [], []
    names = _short_names([choice.path for choice in choices])
    if config.weights:  # a mixture has one source for each path; otherwise all paths make one source
        choices_by_source = [[choice] for choice in choices]
    else:
        choices_by_source = [choices]
        names = [names[0] if len(choices) == 1 else f"{names[0]}+{len(choices) - 1}"]

    sources, notes = [], []
    weights = config.weights or [1.0]
    for source_choices, name, column, weight in zip(choices_by_source, names, config.columns, weights, strict=True):
        files = _distinct(found for choice in source_choices for found in choice.files)
        kept = [found for found in files if found.identity not in held_out]
        if not kept and len(choices_by_source) > 1:
            path = source_choices[0].path
            raise UserError(f"{path} is both a source of the mixture and validation data. Take it out of one.")
        if not kept:
            notes.append("The validation data holds all of the training data, so its loss is not held out.")
        elif len(kept) < len(files):
            notes.append(
                f"{len(files) - len(kept)} of the files in data.path are validation data, and are not trained on."
            )
        named_splits = [choice for choice in source_choices if choice.split == config.split]
        asked_for = {found.identity for choice in named_splits for found in choice.files}
        suspects = [found for found in kept if found.identity not in asked_for and HELD_OUT_NAME.search(found.relative)]
        if 0 < len(suspects) < len(kept):
            notes.append(f"{suspects[0].relative} is trained on too. To hold it out, name it in data.eval_path.")
        sources.append(SourceFiles(name, [found.file for found in kept or files], column, weight))
    return sources, notes


def _validation_sources(config: DataConfig, choices: list[_Choice]) -> list[SourceFiles]:
    columns = config.columns
    if len(columns) != len(choices):
        columns = (columns[0],) * len(choices)
    sources = []
    seen: set[tuple[str, str]] = set()
    for choice, name, column in zip(choices, _short_names([choice.path for choice in choices]), columns, strict=True):
        files = [found for found in _distinct(choice.files) if (found.identity, column) not in seen]
        seen.update((found.identity, column) for found in files)
        if files:
            sources.append(SourceFiles(name, [found.file for found in files], column))
    return sources


def _distinct(files: Iterable[Found]) -> list[Found]:
    """A file that is named twice counts once."""
    return list({found.identity: found for found in files}.values())


def _validation_note(config: DataConfig, choice: _Choice) -> str:
    files = describe(relative_paths(choice.files))
    setting = "data.eval_split" if config.eval_paths else "data.eval_split or data.eval_path"
    return f"Validating on the {choice.split} split of {choice.path}: {files}. To use other data, set {setting}."


def _left_out_notes(config: DataConfig, path: str, splits: Splits, used: set[str]) -> list[str]:
    notes = []
    for name, files in splits.items():
        unused = [found for found in files if found.identity not in used and not found.missing]
        if not unused:
            continue
        if name is None:
            reason, advice = "in no split", "To use every file, set data.find_splits=false."
        else:
            reason = "test data" if usual_name(name) == TEST else f"the {name} split"
            advice = _advice_to_use(config, path, name)
        notes.append(f"Left out of {path}, as {reason}: {describe(relative_paths(unused))}. {advice}")
    return notes


def _advice_to_use(config: DataConfig, path: str, split: str) -> str:
    if path in config.paths and usual_name(split) not in (VALIDATION, TEST):
        return f"To train on it instead, set data.split={split}."
    if not config.eval_paths or path in config.eval_paths:
        return f"To validate on it, set data.eval_split={split}."
    return "To validate on it, add its files to data.eval_path."


def _short_names(paths: list[str]) -> list[str]:
    """Names each path by the fewest last components that tell it apart. The first ones may differ between hosts."""
    split_paths = [_path_components(path) for path in paths]
    distinct = set(split_paths)
    names: list[str] = []
    for components in split_paths:
        length = 1
        while any(other != components and other[-length:] == components[-length:] for other in distinct):
            length += 1
        name = "/".join(components[-length:])
        names.append(f"{name}#{len(names) + 1}" if name in names else name)
    return names


def _path_components(path: str) -> tuple[str, ...]:
    """Splits a path, and drops the components that only mean "every file", such as `**` and `*.parquet`."""
    if path.startswith(("http://", "https://")):
        path = path.partition("?")[0]  # the query may hold a signature
    elif "://" not in path:
        path = str(Path(path).absolute())
    components = tuple(name for name in path.split("/") if name and not re.fullmatch(r"\*+(\..*)?", name))
    return components or ("data",)
