"""Tells from their names which files are tables, and which of those can be read."""

import re
import urllib.parse
from collections.abc import Collection
from pathlib import Path

from mpvaa_jax.readers.tables.delimited import COMPRESSIONS

COMPRESSED = "|".join(map(re.escape, COMPRESSIONS))
TABLE_SUFFIX = re.compile(rf"\.(?:[ct]sv(?:{COMPRESSED})?|parquet|xlsx)$", re.IGNORECASE)
"""The ending of a table that can be read."""
READABLE_KINDS = f".csv or .tsv, perhaps as {', '.join(COMPRESSIONS)}; .parquet; or .xlsx"
_TABLE_LIKE = re.compile(
    r"\.(?:[cpt]sv|tab|txt|dat|parquet|pq|feather|arrow|ipc|orc|avro|xls[xmb]?|ods|jsonl|ndjson|sas7bdat|xpt|dta|sav|"
    rf"rds|rdata|sqlite|db|duckdb|zip|7z|tar|tgz|xz)(?:\.|$)|(?:{COMPRESSED})$",
    re.IGNORECASE,
)
_ABOUT_THE_DATA = re.compile(r"readme|licen[cs]e|changelog|sha\d|md5|synthetic\.txt", re.IGNORECASE)
_HIDDEN_PREFIXES = (".", "~$")
"""Excel keeps a file of the second kind beside a workbook that is open."""
_SECOND_CHOICES = {*COMPRESSIONS, ".xlsx"} - {".gz"}
"""Such a file gives way to any other of its name."""
_NO_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


def visible_files(folder: Path, hidden_prefixes: tuple[str, ...] = _HIDDEN_PREFIXES) -> list[Path]:
    """Lists the files under a folder, at any depth."""
    files = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(name.startswith(hidden_prefixes) for name in path.relative_to(folder).parts)
        if not is_hidden and path.is_file():
            files.append(path)
    return files


def table_files(folder: Path) -> list[Path]:
    """Lists the parts of a table that is a folder. As in Arrow and Spark, none starts with an underscore."""
    files = visible_files(folder, (*_HIDDEN_PREFIXES, "_"))
    return without_copies([path for path in files if TABLE_SUFFIX.search(path.name)])


def table_like_files(folder: Path) -> list[Path]:
    """Lists whatever a user may take for a table, readable or not, but no licence, checksum or their like."""
    files = visible_files(folder)
    return [path for path in files if _TABLE_LIKE.search(path.name) and not _ABOUT_THE_DATA.match(path.name)]


def without_copies(paths: Collection[Path]) -> list[Path]:
    """Leaves out each archive or workbook that lies beside a plainer file of its name, as the two are one table."""
    present = set(paths)
    plain_names = {_without_suffix(path) for path in paths if path.suffix.lower() not in _SECOND_CHOICES}

    def is_copy(path: Path) -> bool:
        if path.suffix.lower() in _SECOND_CHOICES:
            return _without_suffix(path) in plain_names
        return path.suffix.lower() == ".gz" and path.with_suffix("") in present

    return [path for path in paths if not is_copy(path)]


def _without_suffix(path: Path) -> Path:
    return path.with_name(TABLE_SUFFIX.sub("", path.name))


def partition_columns(path: Path) -> dict[str, str | None]:
    """Reads the columns that Hive, Spark and Arrow store in the names of folders.

    Examples:
        >>> partition_columns(Path("kind=diagnosis/system=ICD%2D9/0.parquet"))
        {'kind': 'diagnosis', 'system': 'ICD-9'}
    """
    columns = {}
    for folder in path.parent.parts:
        name, sign, value = folder.partition("=")
        if sign:
            columns[name] = None if value == _NO_PARTITION_VALUE else urllib.parse.unquote(value)
    return columns
