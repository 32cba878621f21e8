"""From the `data` settings to open training and validation data."""

from typing import NamedTuple

from llmtrain.data.corpus import Corpus, in_memory, open_source
from llmtrain.data.discovery import NoSuchSplit, find_files, identity
from llmtrain.data.files import DataFile
from llmtrain.presets.schema import SYNTHETIC, DataConfig


class Datasets(NamedTuple):
    train: Corpus | None  # None for random tokens
    validation: Corpus | None
    notes: tuple[str, ...] = ()


def open_datasets(config: DataConfig) -> Datasets:
    groups = [(path,) for path in config.paths] if config.weights else [config.paths]
    found = [] if config.path in (None, SYNTHETIC) else [_find_all(patterns, config.split) for patterns in groups]
    held_out = _find_validation(config, from_tfds=bool(found) and found[0][0].known_rows is not None)
    validation = Corpus((open_source(held_out, config.columns[0], config.cache_dir),)) if held_out else None
    if config.path == SYNTHETIC:
        return Datasets(None, validation)
    if config.path is None:
        train, builtin_validation = builtin_corpora()
        return Datasets(train, validation or builtin_validation)

    taken, sources, notes = set(map(identity, held_out)), [], []
    for files, column, weight in zip(found, config.columns, config.weights or [1.0], strict=True):
        kept = [file for file in files if identity(file) not in taken]
        if not kept:
            notes.append("The validation data holds all of the training data, so its loss is not held out.")
        elif len(kept) < len(files):
            notes.append(
                f"{len(files) - len(kept)} of the files in data.path are validation data, and are not trained on."
            )
        sources.append(open_source(kept or files, column, config.cache_dir, weight))
    return Datasets(Corpus(tuple(sources)), validation, tuple(notes))


def _find_all(patterns: tuple[str, ...], split: str) -> list[DataFile]:
    """A file that is named twice counts once."""
    return list({identity(file): file for pattern in patterns for file in find_files(pattern, split)}.values())


def _find_validation(config: DataConfig, from_tfds: bool) -> list[DataFile]:
    """data.eval_path, or else the validation split of a TFDS directory that has one."""
    if config.eval_path:
        patterns = (config.eval_path,) if isinstance(config.eval_path, str) else config.eval_path
        return _find_all(patterns, config.eval_split or "validation")
    try:
        return find_files(config.paths[0], config.eval_split or "validation") if from_tfds else []
    except NoSuchSplit:
        if config.eval_split:
            raise
        return []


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
