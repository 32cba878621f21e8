"""From the `data` settings to open training and validation data."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from llmtrain.data.corpus import Corpus, in_memory, open_source
from llmtrain.data.discovery import NoSuchSplit, find_files, identity
from llmtrain.data.files import DataFile
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import SYNTHETIC, DataConfig

HELD_OUT_NAME = re.compile(r"(?<![a-z])(validation|valid|val|test|dev)(?![a-z])", re.IGNORECASE)


class Datasets(NamedTuple):
    train: Corpus | None  # None for random tokens
    validation: Corpus | None
    notes: tuple[str, ...] = ()


def open_datasets(config: DataConfig) -> Datasets:
    groups = [(path,) for path in config.paths] if config.weights else [config.paths]
    by_path = {path: find_files(path, config.split) for path in config.paths if config.path != SYNTHETIC}
    held_out = _find_validation(
        config, tfds=[path for path, files in by_path.items() if files[0].known_rows is not None]
    )
    validation = Corpus((open_source(held_out, config.columns[0], config.cache_dir),)) if held_out else None
    if config.path == SYNTHETIC:
        return Datasets(None, validation)
    if config.path is None:
        train, builtin_validation = builtin_corpora()
        return Datasets(train, validation or builtin_validation)

    taken, sources, notes = set(map(identity, held_out)), [], []
    for paths, column, weight in zip(groups, config.columns, config.weights or [1.0], strict=True):
        files = _distinct(by_path[path] for path in paths)
        kept = [file for file in files if identity(file) not in taken]
        if not kept and len(groups) > 1:
            raise UserError(f"{paths[0]} is both a source of the mixture and validation data. Take it out of one.")
        if not kept:
            notes.append("The validation data holds all of the training data, so its loss is not held out.")
        elif len(kept) < len(files):
            notes.append(
                f"{len(files) - len(kept)} of the files in data.path are validation data, and are not trained on."
            )
        if 0 < len(named := [file for file in kept if HELD_OUT_NAME.search(file.basename)]) < len(kept):
            notes.append(f"{named[0].basename} is trained on too. To hold it out, name it in data.eval_path.")
        sources.append(open_source(kept or files, column, config.cache_dir, weight))
    return Datasets(Corpus(tuple(sources)), validation, tuple(notes))


def _distinct(lists: Iterable[list[DataFile]]) -> list[DataFile]:
    """A file that is named twice counts once."""
    return list({identity(file): file for files in lists for file in files}.values())


def _find_validation(config: DataConfig, tfds: list[str]) -> list[DataFile]:
    """data.eval_path, or else the validation splits of the training data's `tfds` directories."""
    found = []
    for path in config.eval_paths or tfds:
        try:
            found.append(find_files(path, config.eval_split or "validation"))
        except NoSuchSplit:
            if config.eval_paths or config.eval_split:
                raise
    files = _distinct(found)
    if (config.split != "train" and not tfds) or (config.eval_split and all(file.known_rows is None for file in files)):
        raise UserError("data.split and data.eval_split apply to TFDS directories only. Pick other files with a glob.")
    return files


def builtin_corpora() -> tuple[Corpus, Corpus]:
    """Training and validation parts of the Python language reference, which ships with the interpreter."""
    from pydoc_data.topics import topics

    # Topics quote each other at length; a repeated paragraph would leak into validation.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    documents = [""]
    for paragraph in paragraphs:
        if len(documents[-1]) > 600:
            documents.append("")
        documents[-1] += paragraph + "\n\n"
    validation = documents[::20]
    del documents[::20]
    return in_memory("python-reference", documents), in_memory("python-reference-validation", validation)
