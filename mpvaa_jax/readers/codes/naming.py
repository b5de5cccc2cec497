"""Applies a user's tables of names (`data.names`) and of matches (`data.matches`) to the records."""

import dataclasses
import os
from collections import Counter

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.codes.checks import is_malformed
from mpvaa_jax.readers.codes.keys import code_keys, spelled_key
from mpvaa_jax.readers.codes.maps import CCS_CODE, find_group_rows, read_groups
from mpvaa_jax.readers.results import as_float32, item_names
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.folder import some_of
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.records import Cohort, categories
from mpvaa_jax.records.schema import CODE_PREFIXES, IN_WORDS, LAB

_NAME_COLUMNS = ("name", "long_title", "long_desc", "title", "description", "label")
_ICD_SYSTEMS = ("ICD9", "ICD10")
_LEAST_WELL_FORMED = 0.99
_NAMED = "the tables of names that name something"
_MATCHED = "the matches that were used"


def _read_names(path: str, reading: Reading) -> pd.DataFrame:
    """Gives kind, system, code and name. A multi-level CCS file gives its single-level categories."""
    table = Table.of(path, "names", Reading(reading.options))
    if CCS_CODE in table.columns([CCS_CODE, "code", *_NAME_COLUMNS]):
        rows = read_groups(path).dropna(subset="name")
        return rows.assign(system="CCS", code=rows.group.str.removeprefix("CCS ")).drop_duplicates("code")
    _, name_column = table.pick(["code"], _NAME_COLUMNS)

    def convert(chunk: Chunk) -> dict[str, object]:
        scope = {"kind": chunk.text("kind"), "system": chunk.text("system")}
        return scope | {"code": chunk.codes("code"), "name": chunk.text(name_column)}

    rows = table.frame(convert, ["code", name_column], ["kind", "system"]).dropna(subset=["code", "name"])
    rows = rows.drop_duplicates(ignore_index=True)
    repeated = rows.code[rows.duplicated(["kind", "system", "code"])]
    if len(repeated):
        raise InputError(f"{path} gives code {repeated.iloc[0]!r} two names. Remove one, or add a column system.")
    return rows


def _have_form_of(codes: pd.Series, kind: str, system: str) -> bool:
    kinds, systems = (pd.Series(part, codes.index, dtype="string") for part in (kind, system))
    keys = code_keys(kinds, systems, codes)
    return 1 - is_malformed(pd.Categorical(keys)).mean() >= _LEAST_WELL_FORMED


def _names_for(keys: list[str], rows: pd.DataFrame) -> dict[str, str]:
    """ICD-9 and ICD-10 share codes, such as V10. So rows without a system name only a version whose form all have."""
    is_lab = rows.kind.astype("string").str.lower().fillna("") == "lab"
    of_labs = dict(zip("lab/" + item_names(rows.code[is_lab]), rows.name[is_lab], strict=True))
    items = {key.partition(IN_WORDS)[0].replace(LAB, "lab/", 1) for key in keys if key.startswith(LAB)}
    names = {item: of_labs[item.partition(" [")[0]] for item in items if item.partition(" [")[0] in of_labs}

    by_scope: dict[tuple[str, ...], list[str]] = {}
    for key in keys:
        if key.startswith(CODE_PREFIXES):
            by_scope.setdefault(tuple(key.split("/")[:2]), []).append(key)
    unscoped = rows.system.isna() & ~is_lab
    for (kind, system), own in by_scope.items():
        is_foreign = system in _ICD_SYSTEMS and unscoped.any() and not _have_form_of(rows.code[unscoped], kind, system)
        usable = rows[~(unscoped & is_foreign)].reset_index(drop=True)
        found = zip(own, find_group_rows(own, usable), strict=True)
        names |= {key: usable.name[row] for key, row in found if row >= 0}
    return names


def _with_names(records: Cohort, reading: Reading) -> Cohort:
    findings = reading.findings
    keys = records.events.code.cat.categories.tolist()
    for path in reversed(reading.options.names.split(os.pathsep)):
        names = _names_for(keys, _read_names(path, reading))
        findings.names |= {key: Counter([name.replace("\xa0", " ")]) for key, name in names.items()}
        findings.see(_NAMED, [path] if names else [])
    return dataclasses.replace(records, names=findings.commonest_names())


def read_matches(reading: Reading) -> pd.DataFrame:
    """Reads `data.matches`, as the columns `match` and `factor`, indexed by key. An empty match is missing."""

    def keys(chunk: Chunk, column: str) -> pd.Categorical:
        written = chunk.text(column)
        is_odd = ~written.isna() & ~categories.matches(
            written, r"^(?:diagnosis|procedure|medication|lab|event|view) */."
        )
        if is_odd.any():
            chunk.fail(column, is_odd, "is no key, such as diagnosis/ICD10/I50 or lab/sodium.")
        return categories.relabel(written, lambda names: names.map(spelled_key))

    def convert(chunk: Chunk) -> dict[str, object]:
        key = keys(chunk, "code")
        match = keys(chunk, "match")
        factor = np.where(chunk.text("factor").isna(), 1, chunk.numbers("factor"))
        problems = {
            ("code", "is missing."): key.isna(),
            ("factor", "is not a number above 0."): ~(factor > 0),
            ("match", "is a lab where the code is none, or the other way."): ~match.isna()
            & (categories.matches(key, f"^{LAB}") != categories.matches(match, f"^{LAB}")),
        }
        for (column, problem), rows in problems.items():
            if rows.any():
                chunk.fail(column, rows, problem)
        return {"code": key, "match": match, "factor": factor}

    path = reading.options.matches
    rows = Table.of(path, "matches", Reading(reading.options)).frame(convert, ["code", "match"], ["factor"])
    rows = rows.drop_duplicates().set_index("code")
    if rows.index.has_duplicates:
        raise InputError(f"{path} gives {rows.index[rows.index.duplicated()][0]} two matches. Remove one.")
    return rows


def _with_matches(records: Cohort, reading: Reading) -> Cohort:
    """Renames events. A matched one loses its name and its unit, so that a model takes it for its own."""
    matches = read_matches(reading)
    code = records.events.code.array
    parts = categories.labels(code).str.partition(IN_WORDS).reindex(columns=[0, 1, 2]).astype("string")
    found = matches.reindex(parts[0]).reset_index(drop=True)
    renamed = categories.categorical(code.codes, found.match.fillna(parts[0]) + parts[1] + parts[2])
    value = as_float32(records.events.value.to_numpy() * categories.per_row(code, found.factor.fillna(1), 1))

    findings = reading.findings
    findings.see(_MATCHED, matches.index.intersection(parts[0]))
    for key in matches.index:
        findings.names.pop(key.replace(LAB, "lab/", 1), None)
    return dataclasses.replace(
        records,
        events=records.events.assign(code=categories.concatenate([renamed]), value=value),
        names=findings.commonest_names(),
        units={key: unit for key, unit in records.units.items() if key not in matches.match.dropna().index},
        matched=matches.match.fillna("").to_dict(),
    )


def with_names_and_matches(records: Cohort, reading: Reading) -> Cohort:
    """Applies whichever of the two settings are given."""
    if reading.options.names:
        records = _with_names(records, reading)
    return _with_matches(records, reading) if reading.options.matches else records


def warn_of_unused(matched: dict[str, str], reading: Reading) -> None:
    """Warns of a table of names, or of matches, that applied to nothing in the whole data set."""
    seen = reading.findings.seen
    for path in filter(None, reading.options.names.split(os.pathsep)):
        if path not in seen.get(_NAMED, ()):
            warn(f"{path} names none of the records' codes. Check its codes, and its kind and system if it has them.")
    unused = [key for key in matched if key not in seen.get(_MATCHED, ())]
    if unused:
        warn(f"data.matches lists keys that the records lack: {some_of(unused)}. Check their spelling.")
