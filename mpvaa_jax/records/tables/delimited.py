"""Streams a delimited text file, whatever its encoding, delimiter and title rows."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Generator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError

_HEAD_BYTES = 1 << 18
_HEAD_LINES = 50
_BLOCK_BYTES = 8 << 20
_LARGEST_BLOCK_BYTES = 2**31 - 1
_LAST_ROW = "\x1aend of file\x1a"


def column_name(header: object) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().strip("\ufeff\"' ").lower())


class _Utf8Stream(io.RawIOBase):
    """A file as UTF-8, followed by `tail`."""

    def __init__(self, path: Path, encoding: str, tail: bytes = b"") -> None:
        with path.open("rb") as file:
            gzipped = file.read(2) == b"\x1f\x8b"
        self._open = lambda: pa.input_stream(str(path), compression="gzip" if gzipped else None)
        encoding = encoding or self._detect()
        self._file, self._tail, self.stopped = self._open(), tail, False
        try:
            self._decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        except LookupError:
            raise InputError(f"data.encoding={encoding} is not a known encoding.") from None

    def _detect(self) -> str:
        """UTF-16, or nothing: UTF-8 and Windows-1252 pass through, and are told apart value by value."""
        with self._open() as file:
            start = file.read(4)
        if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        return {start[1::2]: "utf-16-le", start[::2]: "utf-16-be"}.get(b"\0\0", "")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if self.stopped:
            return b""
        data = self._file.read(max(2, size // 3) if self._decoder else size)
        if self._decoder:
            data = self._decoder.decode(data, final=not data).encode()
        if not data:
            data, self._tail = self._tail, b""
        return data


class DelimitedFile:
    """The header is the first of the top lines that names the most of `expected`."""

    def __init__(self, path: Path, expected: Collection[str], options: DataConfig) -> None:
        self.path, self._options = path, options
        try:
            head = _Utf8Stream(path, options.encoding).read(_HEAD_BYTES)
        except (OSError, UnicodeError) as error:
            raise self._unreadable(error) from None
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a workbook or an archive, not text. Save the table as CSV.")
        if not head.strip():
            raise InputError(f"{path} is empty: it has no header row.")
        candidates = []
        for number, line in enumerate(head.splitlines()[:_HEAD_LINES], 1):
            text = line[: csv.field_size_limit()].decode(errors="replace").lstrip("\ufeff").replace("\0", "")
            for delimiter in ",;\t|":
                cells = [column_name(cell) for cell in next(csv.reader([text], delimiter=delimiter), [])]
                score = (len(set(cells) & set(expected)), any(cells), -number, len(cells))
                candidates.append((score, number, cells, delimiter))
        _, self._skip_lines, self.columns, self.delimiter = max(candidates, key=lambda found: found[0])
        for name in expected:
            if self.columns.count(name) > 1:
                raise InputError(f"{path} has two columns named {name}. Remove or rename one.")

    def batches(
        self, names: Sequence[str], multiline: Collection[str] = ()
    ) -> Generator[dict[str, pa.Array], None, None]:
        """The named columns as strings. Only `multiline` columns may hold line breaks."""
        keys = {name: f"c{self.columns.index(name)}" for name in names}
        ragged: list[pyarrow.csv.InvalidRow] = []
        ended: list[bool] = []

        def on_invalid(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.startswith(_LAST_ROW):
                ended.append(True)
            elif row.text.strip(f' \t"\x1a{self.delimiter}'):
                ragged.append(row)
                return "error"
            return "skip"

        # An unclosed quote swallows the rest of the file without an error. It would swallow this row too.
        tail = f"\n{_LAST_ROW}{self.delimiter * len(self.columns)}\n".encode()
        stream = _Utf8Stream(self.path, self._options.encoding, tail)
        try:
            with pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    column_names=[f"c{number}" for number in range(len(self.columns))],
                    skip_rows=self._skip_lines,
                    block_size=min(max(_BLOCK_BYTES, 4 * self._options.max_field_bytes), _LARGEST_BLOCK_BYTES),
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=on_invalid
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=list(keys.values()),
                    column_types=dict.fromkeys(keys.values(), pa.binary()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ) as reader:
                for batch in reader:
                    yield {name: self._decode(name, batch[key], name in multiline) for name, key in keys.items()}
        except (pa.ArrowInvalid, OSError, UnicodeError) as error:
            if ragged and _LAST_ROW not in ragged[0].text:
                raise InputError(
                    f"{self.path}, row {ragged[0].number}: {ragged[0].actual_columns} fields where the header "
                    f"has {len(self.columns)}. Quote values that hold {self.delimiter!r}, or fix the row."
                ) from None
            raise self._unclosed() if ragged else self._unreadable(error) from None
        finally:
            stream.stopped = True
        if not ended:
            raise self._unclosed()

    def _decode(self, name: str, raw: pa.Array, multiline: bool) -> pa.Array:
        data = raw.buffers()[2]
        if not multiline and data is not None and b"\n" in data.to_pybytes():
            inner = pc.match_substring_regex(raw, r"\S\s*\n\s*\S")
            if pc.any(inner).as_py():
                raise InputError(f"{self.path}: a value of {name} runs over several lines. Close its quote.")
        try:
            return raw.cast(pa.string())
        except pa.ArrowInvalid:
            return pa.array([value and _lenient(value) for value in raw.to_pylist()], pa.string())

    def _unclosed(self) -> InputError:
        return InputError(f"{self.path} ends inside a quoted value: it is truncated, or a quote is not closed.")

    def _unreadable(self, error: Exception) -> InputError:
        if "straddl" in str(error):
            return InputError(
                f"{self.path} has a row longer than data.max_field_bytes ({self._options.max_field_bytes:,}). "
                "Look for a quote that is not closed, or raise the limit."
            )
        if isinstance(error, UnicodeError):
            return InputError(f"{self.path} is not in the encoding that it was read as. Set data.encoding.")
        # A parser's message quotes the row, which may be a note.
        reason = str(error) if isinstance(error, OSError) else "it is not delimited text"
        return InputError(f"{self.path} is truncated or damaged ({reason}). Copy or download it again.")


def _lenient(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("cp1252", errors="replace")
