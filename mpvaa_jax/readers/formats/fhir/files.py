"""Finds the files of FHIR resources, and turns them into tables in one pass."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.formats.fhir.resources import COLUMNS, Resource, rows_of
from mpvaa_jax.readers.tables.delimited import open_lines
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.tables.listing import COMPRESSED, visible_files
from mpvaa_jax.readers.tables.typed import ConvertedRows

_JSON_FILE = re.compile(rf"\.(?P<kind>ndjson|jsonl|json)(?:{COMPRESSED})?$", re.IGNORECASE)
_HEAD_CHARACTERS = 1 << 20


def resource_files(folder: Folder) -> Iterator[Path]:
    """Yields the JSON files that hold resources, which an export's log and its manifest do not."""
    for path in visible_files(folder.path):
        if _JSON_FILE.search(path.name):
            with open_lines(path, folder.reading.options.encoding) as text:
                if '"resourceType"' in text.read(_HEAD_CHARACTERS):
                    yield path


def _documents(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Yields a file's one JSON document, or that of each line, with the line that it starts on."""
    is_whole = ".json" in [suffix.lower() for suffix in path.suffixes[-2:]]
    with open_lines(path, encoding) as lines:
        for number, text in enumerate([lines.read()] if is_whole else lines, 1):
            try:
                if text.strip():
                    yield number, json.loads(text.removeprefix("\ufeff"))
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{path}, line {number + error.lineno - 1}, is not valid JSON ({error.msg}). "
                    "A .json file holds one resource or bundle, and a .ndjson file has one on each line."
                ) from None


def _resources(content: dict[str, Any], local_ids: dict[str, str]) -> Iterator[Resource]:
    """Unpacks bundles, whose entries may refer to each other by their full URLs."""
    if content["resourceType"] != "Bundle":
        yield Resource(content, local_ids)
        return
    entries = [entry for entry in content.get("entry", ()) if "resource" in entry]
    local_ids = {}
    for entry in entries:
        if "fullUrl" in entry:
            local_ids[entry["fullUrl"]] = entry["resource"].setdefault("id", re.split("[:/]", entry["fullUrl"])[-1])
    for entry in entries:
        yield from _resources(entry["resource"], local_ids)


def convert(folder: Folder) -> dict[str, ConvertedRows]:
    """Gives the tables of `COLUMNS`."""
    tables = {name: ConvertedRows(str(folder.path), columns) for name, columns in COLUMNS.items()}
    for path in resource_files(folder):
        folder.reading.opened.add(path)
        for line, content in _documents(path, folder.reading.options.encoding):
            try:
                for resource in _resources(content, {}):
                    for table, row in rows_of(resource):
                        tables[table].add(row)
            except (AttributeError, KeyError, TypeError, ValueError, LookupError):
                raise InputError(f"{path}, from line {line}, holds a resource that is not valid FHIR R4.") from None
    return tables
