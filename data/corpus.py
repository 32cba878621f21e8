"""Finds and opens the files of a data set."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmtrain.data.readers import READERS, MemoryReader, Reader
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import local_path

NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)(\..*)?|.*\.md|dataset_infos?\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Corpus:
    files: tuple[Reader, ...]

    @property
    def row_counts(self) -> list[int]:
        return [file.rows for file in self.files]

    @property
    def rows(self) -> int:
        return sum(self.row_counts)

    @property
    def text_bytes(self) -> int:
        return sum(file.text_bytes for file in self.files)

    @cached_property
    def block_rows(self) -> int:
        """How many rows are read and shuffled together: a power of two that holds 1 to 2 MiB of text."""
        rows = (2 << 20) * self.rows // max(self.text_bytes, 1)
        return 1 << min(max(rows.bit_length() - 1, 0), 12)

    @property
    def format(self) -> str:
        return "+".join(sorted({file.format for file in self.files}))

    def fingerprint(self) -> list[str]:
        """One line a file. Moving the files to another folder keeps it."""
        return [f"{Path(file.name).name} ({file.rows} rows, checksum {file.checksum:08x})" for file in self.files]


def find_files(patterns: str | Sequence[str]) -> list[Path]:
    """Expands files, folders and globs, each in sorted order. A file that is named twice counts once."""
    files = [file for pattern in ([patterns] if isinstance(patterns, str) else patterns) for file in _expand(pattern)]
    return list({file.resolve(): file for file in files}.values())


def _expand(pattern: str) -> list[Path]:
    path = local_path(pattern)
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = {file for match in matches for file in (_data_in(match) if match.is_dir() else [match]) if file.is_file()}
    if not files:
        raise UserError(
            f"No data file at {pattern}. Give a file, a glob, or a folder of .parquet, .jsonl or .txt files."
        )
    if len(suffixes := sorted({file.suffix.lower() for file in files})) > 1 and path.is_dir():
        kinds = " and ".join(suffix or "extensionless" for suffix in suffixes)
        example = next((suffix for suffix in READERS if suffix in suffixes), ".jsonl")
        raise UserError(f"{path} holds {kinds} files. Pick with a glob, such as {path}/*{example}")
    return sorted(files)


def _data_in(folder: Path) -> Iterator[Path]:
    if (folder / "run.json").exists():  # a run folder, with metrics that look like data
        return
    for path in folder.iterdir():
        if not NOT_DATA.fullmatch(path.name):
            yield from _data_in(path) if path.is_dir() else [path]


def open_corpus(paths: Sequence[Path], column: str) -> Corpus:
    files: list[Reader] = []
    for path in paths:
        if path.suffix.lower() not in READERS:
            raise UserError(f"{path} is not in a known format. Use files that end in {', '.join(READERS)}.")
        files.append(READERS[path.suffix.lower()](path, column))
    if not any(file.rows for file in files):
        raise UserError(
            f"There are no rows in {', '.join(map(str, paths[:3])) or 'an empty list'}. Give data with text."
        )
    return Corpus(tuple(files))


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
    return (
        Corpus((MemoryReader("python-reference", documents),)),
        Corpus((MemoryReader("python-reference-validation", validation),)),
    )
