"""Streams a delimited text file, whatever its encoding, delimiter and title rows."""

import contextlib
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import IO, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.lending import Lender

Columns: TypeAlias = dict[str, pa.Array]
"""Some rows of a table: the values of each column, by its name."""

_DELIMITERS = ",;\t|"
_HEAD_BYTES = 1 << 18
HEAD_LINES = 50
"""The header is looked for in this many lines."""
_SMALLEST_BLOCK_BYTES = 8 << 20
_LARGEST_BLOCK_BYTES = 2**31 - 1
_LONGEST_VALUES_IN_A_BLOCK = 4
_BLOCKS_IN_A_BATCH = 3
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}
"""Arrow's name for the compression that each ending stands for."""
_GZIP_SIGNATURE = b"\x1f\x8b"
_ZIP_SIGNATURE = b"PK\x03\x04"
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_END_MARKER = "\x1aend of file\x1a"
"""The start of a row that is added after a file's last, to see whether the parser gets there."""
_INNER_LINE_BREAK = r"\S\s*\n\s*\S"
_PROSE_COLUMNS = {"text", "note_text", "text_value", "description"}
_NAME_COLUMNS = {"name", "term", "concept_name", "long_title", "value", "value_source_value", "lexical_variant"}
_WRAPPED_COLUMNS = _NAME_COLUMNS | {"vector"}
"""Prose, names and printed arrays may hold line breaks. Elsewhere, one means that a quote was not closed."""


def column_name(header: object) -> str:
    """Gives a header cell the spelling that readers ask for.

    Examples:
        >>> column_name("'ICD-9-CM CODE'")
        'icd_9_cm_code'
    """
    bare = str(header).strip().strip("\ufeff\"' ")
    return re.sub(r"[\s-]+", "_", bare.lower())


def _unpacked(path: Path) -> pa.NativeFile:
    """Opens a file as its ending says. Browsers pack and unpack gzip without renaming, so there the content decides."""
    with path.open("rb") as file:
        if file.read(len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE:
            return pa.input_stream(str(path), compression="gzip")
    suffix = path.suffix.lower()
    return pa.input_stream(str(path), compression=None if suffix == ".gz" else COMPRESSIONS.get(suffix))


def _wrong_encoding(path: Path, encoding: str) -> InputError:
    return InputError(
        f"{path} is not in {encoding or 'UTF-8'}. Save it as UTF-8, or name its encoding, as in data.encoding=cp1252."
    )


@contextlib.contextmanager
def open_lines(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Opens a text file that is no table."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        with io.TextIOWrapper(_unpacked(path), encoding or "utf-8-sig") as lines:
            yield lines
    except UnicodeError:
        raise _wrong_encoding(path, encoding) from None


class _Utf8Stream:
    """A file, unpacked, as UTF-8 and followed by `tail`. It ends at once when `stopped` is set."""

    def __init__(self, path: Path, encoding: str, tail: bytes = b"") -> None:
        # This tells Unicode's encodings apart, in any text that starts in ASCII or with a byte order mark.
        encoding = encoding or json.detect_encoding(_unpacked(path).read(4)).removesuffix("-sig")
        try:
            self._file = pa.transcoding_input_stream(_unpacked(path), encoding, "utf-8")
        except LookupError:
            raise InputError(f"data.encoding={encoding} is not a known encoding.") from None
        self._tail = tail
        self.stopped = False

    def read(self, size: int) -> bytes:
        """Gives the next bytes, or none at the end."""
        if self.stopped:
            return b""
        data = self._file.read(size)
        if not data:
            data = self._tail
            self._tail = b""
        return data


class _Header(NamedTuple):
    """A line, split at one delimiter, that may be the header."""

    line_number: int
    delimiter: str
    columns: list[str]


def _possible_headers(head: bytes) -> Iterator[_Header]:
    """Yields each of the top lines, split at each delimiter."""
    for line_number, raw_line in enumerate(head.splitlines()[:HEAD_LINES], 1):
        line = raw_line[: csv.field_size_limit()].decode(errors="replace")
        line = line.lstrip("\ufeff").replace("\0", "")
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            yield _Header(line_number, delimiter, [column_name(cell) for cell in cells])


def _find_header(head: bytes, expected: Collection[str]) -> _Header:
    """Prefers the most expected names, then a line that is not blank, then the earliest, then the most columns."""

    def merit(header: _Header) -> tuple[int, bool, int, int]:
        expected_names = len(set(header.columns) & set(expected))
        return expected_names, any(header.columns), -header.line_number, len(header.columns)

    return max(_possible_headers(head), key=merit)


class _InvalidRows:
    """Judges the rows whose number of fields is not the header's, as the parser meets them."""

    def __init__(self, delimiter: str) -> None:
        self._blank_characters = f' \t"\x1a{delimiter}'
        self.saw_end_marker = False
        self.first_ragged: pyarrow.csv.InvalidRow | None = None

    def judge(self, row: pyarrow.csv.InvalidRow) -> str:
        """Tells the parser to skip the end marker and blank rows, and to stop at any other."""
        if row.text.startswith(_END_MARKER):
            self.saw_end_marker = True
            return "skip"
        if not row.text.strip(self._blank_characters):
            return "skip"
        if self.first_ragged is None:
            self.first_ragged = row
        return "error"


class DelimitedFile:
    """A CSV file or one like it, perhaps compressed, whose header is the top line with the most expected names."""

    def __init__(self, path: Path, expected: Collection[str], options: DataConfig, *, bare_tabs: bool) -> None:
        self.path = path
        self._options = options
        header = _find_header(self._read_head(), expected)
        self.headers = header.columns
        self.delimiter = header.delimiter
        self._header_line = header.line_number
        self._has_quotes = not (bare_tabs and self.delimiter == "\t")

    def batches(self, names: Sequence[str]) -> Iterator[Columns]:
        """Reads some columns from the top. The next batch is parsed on another thread meanwhile."""
        with contextlib.closing(self._blocks(names)) as blocks, ThreadPoolExecutor(1) as pool:
            pending = pool.submit(_next_batch, blocks)
            while columns := pending.result():
                pending = pool.submit(_next_batch, blocks)
                yield columns

    def _blocks(self, names: Sequence[str]) -> Generator[Columns, None, None]:
        keys = {name: _column_key(self.headers.index(name)) for name in names}
        invalid_rows = _InvalidRows(self.delimiter)
        # An unclosed quote swallows the rest of the file without an error. It would swallow this row too, which has
        # one field too many so that `invalid_rows` sees it.
        last_row = f"\n{_END_MARKER}{self.delimiter * len(self.headers)}\n"
        stream = _Utf8Stream(self.path, self._options.encoding, tail=last_row.encode())
        lender = Lender()
        try:
            for batch in self._open_parser(stream, list(keys.values()), invalid_rows, lender):
                yield {name: self._decode(name, batch[key]) for name, key in keys.items()}
        except (pa.ArrowInvalid, OSError, UnicodeError) as error:
            if invalid_rows.first_ragged is not None:
                raise self._ragged(invalid_rows.first_ragged) from None
            raise self._unreadable(error) from None
        finally:
            stream.stopped = True
            lender.wait()
        if not invalid_rows.saw_end_marker:
            raise self._unclosed()

    def _read_head(self) -> bytes:
        """Reads the start of the file, and refuses one that cannot have a header."""
        try:
            head = _Utf8Stream(self.path, self._options.encoding).read(_HEAD_BYTES)
        except (OSError, UnicodeError) as error:
            raise self._unreadable(error) from None
        if head.startswith((_ZIP_SIGNATURE, _XLS_SIGNATURE)):
            raise InputError(f"{self.path} is a workbook or an archive, not text. Save it as .csv or .xlsx.")
        if not head.strip():
            raise InputError(f"{self.path} is empty: it has no header row.")
        return head

    def _open_parser(
        self, stream: _Utf8Stream, keys: list[str], invalid_rows: _InvalidRows, lender: Lender
    ) -> pyarrow.csv.CSVStreamingReader:
        """Starts Arrow's parser below the header. It gives bytes, which may yet turn out not to be UTF-8."""
        block_bytes = max(_SMALLEST_BLOCK_BYTES, _LONGEST_VALUES_IN_A_BLOCK * self._options.max_field_bytes)
        read_options = pyarrow.csv.ReadOptions(
            column_names=[_column_key(place) for place in range(len(self.headers))],
            skip_rows=self._header_line,
            block_size=min(block_bytes, _LARGEST_BLOCK_BYTES),
            use_threads=False,
        )
        parse_options = functools.partial(
            pyarrow.csv.ParseOptions,
            delimiter=self.delimiter,
            quote_char='"' if self._has_quotes else False,
            newlines_in_values=True,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            include_columns=keys,
            column_types=dict.fromkeys(keys, pa.binary()),
            null_values=[""],
            strings_can_be_null=True,
        )
        return pyarrow.csv.open_csv(
            pa.PythonFile(SimpleNamespace(read=lender.lend(stream.read), closed=False, close=lambda: None), "r"),
            read_options,
            parse_options(invalid_row_handler=lender.lend(invalid_rows.judge)),
            convert_options,
        )

    def _decode(self, name: str, raw: pa.Array) -> pa.Array:
        """Turns a column of bytes into strings."""
        if name not in _PROSE_COLUMNS:
            self._check_line_breaks(name, raw)
        try:
            return raw.cast(pa.string())
        except pa.ArrowInvalid:
            raise _wrong_encoding(self.path, self._options.encoding) from None

    def _check_line_breaks(self, name: str, raw: pa.Array) -> None:
        """Looks for the rows that a stray quote has swallowed."""
        _validity, _offsets, data = raw.buffers()
        # One search of all the bytes spares most columns the slower search of each value.
        if data is None or b"\n" not in data.to_pybytes():
            return
        broken = raw.filter(pc.match_substring_regex(raw, _INNER_LINE_BREAK))
        if len(broken) and name not in _WRAPPED_COLUMNS:
            raise InputError(f"{self.path}: a value of {name} runs over several lines. Close its quote.")
        if any(value.count(self.delimiter.encode()) >= len(self.headers) - 1 for value in broken.to_pylist()):
            raise InputError(f"{self.path}: a value of {name} seems to hold whole rows. Look for a stray quote.")

    def _ragged(self, row: pyarrow.csv.InvalidRow) -> InputError:
        """Explains a row with the wrong number of fields."""
        if _END_MARKER in row.text:
            return self._unclosed()
        return InputError(
            f"{self.path}, row {row.number}: {row.actual_columns} fields where the header "
            f"has {len(self.headers)}. Quote values that hold {self.delimiter!r}, or fix the row."
        )

    def _unclosed(self) -> InputError:
        return InputError(f"{self.path} ends inside a quoted value: it is truncated, or a quote is not closed.")

    def _unreadable(self, error: Exception) -> InputError:
        """Explains an error from reading, decoding or parsing."""
        if "straddl" in str(error):  # Arrow says that a row longer than a block "straddles" two block boundaries.
            return InputError(
                f"{self.path} has a row longer than data.max_field_bytes ({self._options.max_field_bytes:,}). "
                "Look for a quote that is not closed, or raise the limit."
            )
        if isinstance(error, UnicodeError):
            return _wrong_encoding(self.path, self._options.encoding)
        # A parser's message quotes the row, which may be a note.
        reason = str(error) if isinstance(error, OSError) else "it is not delimited text"
        return InputError(f"{self.path} is truncated or damaged ({reason}). Copy or download it again.")


def _next_batch(blocks: Iterator[Columns]) -> Columns:
    """Joins the next few blocks, since each batch has a fixed cost. It has no columns once they have run out."""
    taken = list(itertools.islice(blocks, _BLOCKS_IN_A_BATCH))
    return {name: pa.concat_arrays([block[name] for block in taken]) for name in taken[0]} if taken else {}


def _column_key(place: int) -> str:
    """Names a column for the parser by its place, since a header's own names may be blank or repeated."""
    return f"c{place}"
