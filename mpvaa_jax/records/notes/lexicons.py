"""Reads a lexicon: a table of terms and concepts, or the UMLS file MRCONSO.RRF."""

import gzip
from pathlib import Path
from typing import IO

import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.codes.keys import KINDS, code_keys
from mpvaa_jax.records.notes.words import STOP_WORDS
from mpvaa_jax.records.tables.table import Reading, Table

_MRCONSO_FIELDS = 17
_SOURCES = {
    "ICD9CM": "ICD9", "MTHICD9": "ICD9", "ICD10": "ICD10", "ICD10CM": "ICD10", "ICD10PCS": "ICD10",
    "SNOMEDCT_US": "SNOMED", "RXNORM": "RXNORM", "CPT": "CPT4",
}  # fmt: skip
_COLUMNS = ["term", "concept", "kind", "system", "code"]


def open_lines(path: Path) -> IO[str]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="replace")
    return path.open(encoding="utf-8-sig", errors="replace")


def read_lexicon(path: Path, keys: pd.Index, reading: Reading) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The terms (term, concept), and the links (concept, code) to the codes among `keys`."""
    rows = _mrconso(path, reading) if ".rrf" in path.name.lower() else _table(path, reading)
    coded = rows.dropna(subset=["concept", "code"])
    # An ICD-9 code's kind shows in its stem: 42.81 is a procedure, and 428.1 a diagnosis.
    icd9 = coded.system.str.upper().str.replace("-", "").str.startswith("ICD9").fillna(False)
    by_stem = coded.code.str.contains(r"^\d\d(?:\.|$)").map({True: "procedure", False: "diagnosis"})
    kind = coded.kind.str.lower().fillna(by_stem.where(icd9))
    frames = []
    for name in KINDS:
        own = coded[kind.fillna(name) == name]
        frames.append(
            pd.DataFrame({"concept": own.concept, "code": code_keys(own.code.str[:0] + name, own.system, own.code)})
        )
    links = pd.concat(frames).astype("string")
    links = links[links.code.isin(keys)].drop_duplicates().sort_values(["concept", "code"], ignore_index=True)

    terms = rows.dropna(subset=["term", "concept"]).drop_duplicates(["term", "concept"])
    # Matching ignores letter case, so "AS" (aortic stenosis) would mark every "as".
    trivial = terms.term.str.lower().str.fullmatch(rf"\W*(?:{STOP_WORDS}|no|not|all|can|may|\d+)\W*")
    trivial |= terms.term.str.lower().isin(("disease", "disorder", "syndrome", "finding"))
    if trivial.any():
        reading.dropped["lexicon: term is a common word or a number"] += int(trivial.sum())
    # Of the concepts that share a term the first wins, so those that name one of the cohort's codes go first.
    terms = terms[~trivial].assign(unlinked=lambda t: ~t.concept.isin(links.concept))
    return terms.sort_values(["unlinked", "concept", "term"], ignore_index=True)[["term", "concept"]], links


def _table(path: Path, reading: Reading) -> pd.DataFrame:
    table = Table.of(path, "lexicon", reading)
    term, concept = table.pick(["term", "label"], ["concept", "cui", "id"])
    scope = ["kind", "system", "code", "xref"]
    rows = table.frame(
        lambda c: {"term": c.text(term), "concept": c.ids(concept)} | {name: c.codes(name) for name in scope},
        [term, concept],
        scope,
    )
    # An ontology's cross-reference, such as ICD9CM:428.0, is a system and a code.
    xref = rows.xref.str.extract(r"^([^:]+):(.+)$")
    return rows.assign(system=rows.system.fillna(xref[0]), code=rows.code.fillna(xref[1]))[_COLUMNS]


def _mrconso(path: Path, reading: Reading) -> pd.DataFrame:
    rows = []
    try:
        with open_lines(path) as lines:
            for number, line in enumerate(filter(str.strip, lines), 1):
                fields = line.split("|")
                reading.rows["lexicon"] += 1
                if len(fields) < _MRCONSO_FIELDS:
                    raise InputError(f"{path}, line {number}: {len(fields)} fields, where MRCONSO.RRF has 18.")
                if fields[1] == "ENG" and fields[16] == "N":
                    system = _SOURCES.get(fields[11])
                    rows.append((fields[14], fields[0], None, system, fields[13] if system else None))
                else:
                    reading.dropped["lexicon: not English, or suppressed"] += 1
    except (EOFError, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
    return pd.DataFrame(rows, columns=_COLUMNS, dtype="string")
