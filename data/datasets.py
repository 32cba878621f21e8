"""From the `data` settings to counted training and validation data."""

from collections.abc import Sequence
from typing import NamedTuple

from llmtrain.data.cache import Cache
from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.documents import MAX_VOCABULARY, Encoder
from llmtrain.data.index import Indexing, Wanted, index_sources, size_of
from llmtrain.data.readers.base import ReadOptions
from llmtrain.data.readers.formats import open_reader
from llmtrain.data.readers.memory import MemoryReader
from llmtrain.data.selection import SourceFiles, select_files
from llmtrain.data.tokenization.tokenizer import Tokenizer
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import SYNTHETIC, DataConfig


class Datasets(NamedTuple):
    train: Corpus | None  # None for random tokens
    validation: Corpus | None
    notes: tuple[str, ...] = ()


def open_datasets(
    config: DataConfig, tokenizer: Tokenizer, vocab_size: int | None, indexing: Indexing, validation_only: bool = False
) -> Datasets:
    """Finds, counts and checks the data. Without a `vocab_size`, any token id is accepted."""
    if validation_only and config.eval_paths:  # the training files may be gone
        config = config.model_copy(update={"path": SYNTHETIC, "split": "train"})
    selection = select_files(config)
    train = _sources_to_index(selection.train, config)
    validation = _sources_to_index(selection.validation, config)
    if config.path is None:
        train_text, validation_text = builtin_text()
        train = [Wanted(train_text.name, [train_text], 1.0, counted=True)]
        validation = validation or [Wanted(validation_text.name, [validation_text], 1.0, counted=True)]
    if validation_only:
        train = []
    mark_ids = config.mark_ids and tokenizer.marks_ids
    encoder = Encoder(tokenizer, mark_ids, config.skip_bad_rows, vocab_size or MAX_VOCABULARY)
    sources = index_sources([*train, *validation], encoder, Cache(config.cache_dir), indexing)
    for source in sources:
        _check_has_tokens(source)
    skipped = [_skipped_rows_note(source) for source in sources if source.counts.skipped_rows]
    train_corpus = Corpus(tuple(sources[: len(train)])) if train else None
    validation_corpus = Corpus(tuple(sources[len(train) :])) if validation else None
    return Datasets(train_corpus, validation_corpus, (*selection.notes, *skipped))


def _skipped_rows_note(source: Source) -> str:
    about = "" if source.counted else "about "
    return f"Bad rows that are left out of {source.name}: {about}{source.counts.skipped_rows:,}."


def _sources_to_index(sources: Sequence[SourceFiles], config: DataConfig) -> list[Wanted]:
    """Opens each source's readers, and picks the smallest sources for counting, as many as fit in data.count_limit."""
    wanted = []
    for source in sources:
        options = ReadOptions(source.column, config.text_rows, config.delimiter, config.token_dtype, config.use_masks)
        readers = [open_reader(file, options, config.cache_dir) for file in source.files]
        wanted.append(Wanted(source.name, readers, source.weight, counted=False))
    room = config.count_limit
    for size, number in sorted((size_of(source.files), number) for number, source in enumerate(wanted)):
        room -= size
        wanted[number] = wanted[number]._replace(counted=room >= 0)
    return wanted


def _check_has_tokens(source: Source) -> None:
    names, counts = ", ".join(file.name for file in source.files[:3]), source.counts
    if counts.scored:
        return
    if not counts.rows:
        raise UserError(f"There are no rows in {names}. Give data with text.")
    if counts.skipped_rows:
        raise UserError(f"Nothing is left of {names} without its bad rows. Leave out data.skip_bad_rows to see why.")
    if counts.tokens and source.counted:
        raise UserError(
            f"Every label of {names} is -100, so nothing is scored. Mend them, or set data.use_masks=false."
        )
    raise UserError(f"No row of {names} has two tokens, so none can be predicted. Check data.column.")


def builtin_text() -> tuple[MemoryReader, MemoryReader]:
    """Training and validation text from the Python language reference, which ships with the interpreter."""
    from pydoc_data.topics import topics

    # Topics quote each other at length; a repeated paragraph would leak into validation.
    paragraphs = dict.fromkeys(text for name in sorted(topics) for text in topics[name].strip().split("\n\n"))
    documents = [""]
    for paragraph in paragraphs:
        if len(documents[-1]) > 600:
            documents.append("")
        documents[-1] += paragraph + "\n\n"
    validation = documents[::20]
    del documents[::20]
    return MemoryReader("python-reference", documents), MemoryReader("python-reference-validation", validation)
