"""Brings what earlier releases stored up to the current format.

Version 1 gave each lane an equal number of rows. It cut them into spans, shuffled those, and read each span in blocks,
whose rows it shuffled. Such a run keeps its shares, and each lane finishes its epoch on the tokens that it had left.
"""

import posixpath
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.lanes import Position, SourcePosition
from llmtrain.data.order import shuffled
from llmtrain.data.readers.base import Reader
from llmtrain.data.sharding import Cuts, compute_file_sharding, joined, share_of, tokens_by_lane
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import COUNT_EVERYTHING, SMALLEST_SCALE, SYNTHETIC, Config
from llmtrain.presets.validate import validate
from llmtrain.trainer.store.rates import RateSchedule

FORMAT_VERSION = 2

# How version 1 read data, as today's settings. Its positions count rows, so they need every source counted.
VERSION_1_DATA = {
    "find_splits": False,
    "text_rows": "line",
    "use_masks": False,
    "mark_ids": True,
    "plain_tokenizer": True,
    "count_limit": COUNT_EVERYTHING,
}
EQUAL_ROWS_WARNING = (
    "This run keeps the shares of equal rows that it began with. Where rows are uneven, it repeats short ones before "
    "it has seen all the long ones, unless data.epochs is set."
)
END_OF_SOURCE = re.compile(r"the end of a source, read in blocks of (?P<rows>\d+) rows")


class _Version1Position(NamedTuple):
    """Where version 1 stood in one source."""

    epoch: int
    block: int  # among the share's shuffled blocks
    row: int  # among the block's shuffled rows
    token: int  # in that row


def upgrade_record(stored: dict[str, Any], has_trained: bool) -> dict[str, Any]:
    """The cuts and the fingerprint need the data, so the plan upgrades them. Until then `cuts` is None."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    config, identity = stored["config"], stored["identity"]
    for model in (config["model"], identity["model"]):  # in float32, a smaller epsilon acts like this one
        model["norm_eps"] = max(model["norm_eps"], SMALLEST_SCALE)
    rates = RateSchedule.of(validate({name: config[name] for name in ("train", "optimizer")}))
    upgraded: dict[str, Any] = stored | {
        "given_steps": config["train"]["steps"],
        "origin": {},
        "rates": [rates._asdict()],
        "changes": [],
    }
    upgraded |= dict.fromkeys(("cuts", "version_1_files", "devices"))
    if not has_trained:
        return upgraded
    data = config["data"] | VERSION_1_DATA
    if marks := re.search(r"bos (?P<bos>\d+), eos (?P<eos>\d+)", identity["data.tokenizer"]):
        data |= {"start_token": marks["bos"], "end_token": marks["eos"]}
    return upgraded | {"config": config | {"data": data}, "version_1_files": identity["data.path"]}


def upgrade_shares(
    cuts: Cuts | None, files: list[str] | None, corpus: Corpus | None, lanes: int
) -> tuple[Cuts, list[str] | None]:
    """A record's `cuts` and `version_1_files`. The first time, both are worked out from the data as it is now."""
    if cuts is not None:
        return cuts, files
    if corpus is None:
        return [], [SYNTHETIC]
    if not all(source.counted for source in corpus.sources):
        raise UserError("This run began in format 1, so all its data must be counted. Leave out data.count_limit.")
    cuts = [equal_row_cuts(source, lanes) for source in corpus.sources]
    return cuts, version_1_fingerprint(corpus.sources, files or [])


def equal_row_cuts(source: Source, lanes: int) -> list[int]:
    return source.first_tokens([source.rows * lane // lanes for lane in range(lanes + 1)])


def version_1_fingerprint(sources: Sequence[Source], recorded: list[str]) -> list[str]:
    """The fingerprint that version 1 would give. Each source's last line, with its block size, is `recorded`'s."""
    lines, ends = [], filter(END_OF_SOURCE.fullmatch, recorded)
    for source in sources:
        for file, counts in zip(source.files, source.file_counts, strict=True):
            points = _seek_points(file)
            spans = f", in {len(points)} spans" if points else ""
            lines.append(f"{posixpath.basename(file.name)} ({counts.rows} rows{spans}, checksum {_checksum(file):08x})")
        lines.append(next(ends, "the end of a source"))
    return lines


def upgrade_position(
    stored: dict[str, Any], lane: int, config: Config, corpus: Corpus | None, cuts: Cuts, files: list[str] | None
) -> Position:
    """One lane's position, from a checkpoint's `data`. `files` is the record's `version_1_files`."""
    if "format_version" in stored:
        return Position.from_json(stored["lanes"][str(lane)])
    numbers = stored[str(lane)]  # for random tokens and for a mixture, the first is the count of rows made
    if corpus is None:
        return Position(rows=numbers[0])
    sources = [
        upgrade_source_position(stored, lane, number, source, cuts[number], config, files)
        for number, source in enumerate(corpus.sources)
    ]
    return Position(numbers[0] if len(sources) > 1 else 0, tuple(sources))


def upgrade_source_position(
    stored: dict[str, Any],
    lane: int,
    number: int,
    source: Source,
    cuts: list[int],
    config: Config,
    files: list[str] | None,
) -> SourcePosition:
    """One lane's position in the source that the checkpoint holds under `number`."""
    if "format_version" in stored:
        return SourcePosition(**stored["lanes"][str(lane)]["sources"][number])
    # A lane has [epoch, block, row, token] for each source, end to end. A mixture puts its count of rows before them.
    numbers, fields = stored[str(lane)], len(_Version1Position._fields)
    by_source = np.reshape(numbers[len(numbers) % fields :], (-1, fields))
    place = _Version1Position(*by_source[number].tolist())
    block_rows = [int(end["rows"]) for end in map(END_OF_SOURCE.fullmatch, files or ()) if end]
    return _source_position(config.run.seed, lane, source, cuts, block_rows[number], place)


def upgrade_tokens_seen(stored: dict[str, Any], step: int, config: Config) -> int:
    """Version 1 did not count tokens, so its batches are taken as full."""
    return stored["tokens_seen"] if "format_version" in stored else step * config.train.rows * config.train.seq_len


def _source_position(
    seed: int, lane: int, source: Source, cuts: list[int], block_rows: int, place: _Version1Position
) -> SourcePosition:
    """Turns a place in version 1's order into the ranges of tokens that the lane has left in its epoch."""
    epoch, block, row, token = place
    lanes = len(cuts) - 1
    share = (lane + epoch) % lanes
    blocks = list(_blocks(source, lanes, share, block_rows, seed, epoch, share))
    rows_left = shuffled(blocks[block], seed, epoch, share, block)[row:] if blocks else []
    row_ranges = [(number, number + 1) for number in rows_left]
    row_ranges += [(rows.start, rows.stop) for rows in blocks[block + 1 :]]
    bounds = sorted(set(chain.from_iterable(row_ranges)))
    first_token = dict(zip(bounds, source.first_tokens(bounds), strict=True))
    ranges = [(first_token[start], first_token[stop]) for start, stop in row_ranges]
    if rows_left:  # the first of them was read up to `token`
        row_start, row_stop = ranges[0]
        ranges[0] = row_start + token, row_stop
    ranges = joined(ranges)
    start, stop = share_of(cuts, lane, epoch)
    tokens_left = sum(last - first for first, last in ranges)
    trained = tokens_by_lane(cuts, epoch)[lane] + (stop - start) - tokens_left
    return SourcePosition(epoch, trained=trained, ranges=ranges)


def _blocks(source: Source, lanes: int, share: int, size: int, *seed: int) -> Iterator[range]:
    """The rows of each of a share's blocks, in the order in which version 1 read the blocks."""
    spans = []
    for file, start, stop in compute_file_sharding([counts.rows for counts in source.file_counts], lanes)[share]:
        points = _seek_points(source.files[file])
        inside = range(start + size, stop, size) if points is None else [row for row in points if start < row < stop]
        bounds = [source.file_rows[file] + row for row in (start, *inside, stop)]
        spans += [(first, last) for first, last in pairwise(bounds) if first < last]
    for start, stop in shuffled(spans, *seed):
        block_starts = range(start, max(stop - size, start) + 1, size)  # a span's last block takes the remainder too
        for first, last in pairwise([*block_starts, stop]):
            yield range(first, last)


def _seek_points(file: Reader) -> list[int] | None:
    """The only rows at which version 1 could start to read; None for any row."""
    if file.format != "parquet":
        return [0] if _codec(file) else None
    import pyarrow.parquet as pq

    with file.file.open() as stream:
        metadata = pq.read_metadata(stream)
    sizes = (metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))
    return list(accumulate(sizes, initial=0))[:-1]


def _codec(file: Reader) -> str | None:
    return getattr(file, "codec", file.file.codec)  # a TFRecord file's name need not tell


def _checksum(file: Reader) -> int:
    data, checksum = file.file, 0
    if file.format in ("text", "jsonl", "json", "built-in"):
        end_of_row = b"" if file.format == "built-in" else b"\n"
        for row in chain.from_iterable(map(file.rows, file.extents(data.size + 1))):
            value = row.value[row.overlap :] if isinstance(row.value, str | np.ndarray) else ""
            content = value.encode() if isinstance(value, str) else value.astype(np.int64).tobytes()
            checksum = zlib.crc32(content + (end_of_row if row.ends else b""), checksum)
        return checksum
    if file.format == "tfrecord" and data.known_rows is None:
        from llmtrain.data.readers.records import read_frames

        with data.open(0, _codec(file)) as stream:
            for _, stored_checksum in read_frames(stream):
                checksum = zlib.crc32(stored_checksum, checksum)
        return checksum
    return file.checksum()
