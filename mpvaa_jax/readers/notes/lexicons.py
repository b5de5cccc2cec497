"""Reads a lexicon: a table of terms and concepts, or the UMLS file MRCONSO.RRF.

A term is a phrase that notes may use, and a concept is what it means. A link ties a concept to a code. The paper finds
UMLS concepts in notes with MetaMap (§3.2), and a lexicon lets them be found without it.
"""

from pathlib import Path

import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.codes.keys import code_keys
from mpvaa_jax.readers.notes.words import STOP_WORDS
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.delimited import open_lines
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.records.schema import KINDS

_COLUMNS = ["term", "concept", "kind", "system", "code"]
"""What either kind of file is read into."""
_LINK_COLUMNS = ["kind", "system", "code", "xref"]
_CROSS_REFERENCE = r"^(?P<system>[^:]+):(?P<code>.+)$"
_COMMON_WORD_OR_NUMBER = rf"\W*(?:{STOP_WORDS}|no|not|all|can|may|\d+)\W*"
_GENERIC_TERMS = ("disease", "disorder", "syndrome", "finding")

# The places of the fields in a line of MRCONSO.RRF.
_CONCEPT_FIELD = 0
_LANGUAGE_FIELD = 1
_SOURCE_FIELD = 11
_CODE_FIELD = 13
_TERM_FIELD = 14
_SUPPRESS_FIELD = 16
_SYSTEM_OF_SOURCE = {
    "ICD9CM": "ICD9",
    "MTHICD9": "ICD9",
    "ICD10": "ICD10",
    "ICD10CM": "ICD10",
    "ICD10PCS": "ICD10",
    "SNOMEDCT_US": "SNOMED",
    "RXNORM": "RXNORM",
    "CPT": "CPT4",
}


def read_lexicon(path: Path, keys: pd.Index, reading: Reading) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Reads the terms to look for in notes, and the codes that their concepts stand for.

    `keys` is the keys of the cohort's codes. Links to other codes are left out. Returns the terms, with the columns
    `term` and `concept`, in order of precedence; and the links, with the columns `concept` and `code`, which is a key.
    """
    is_mrconso = ".rrf" in path.name.lower()
    rows = _read_mrconso(path, reading) if is_mrconso else _read_table(path, reading)
    links = _links(rows, keys)
    terms = _useful_terms(rows, reading)
    # Of the concepts that share a term the first wins, so those that name one of the cohort's codes go first.
    rivals = set(terms.concept[terms.term.str.lower().duplicated(keep=False)]) & set(rows.concept[rows.code.notna()])
    linked = set(links.concept)
    linked |= {concept for concept in rivals if reading.findings.anywhere(f"a code of {concept}", concept in linked)}
    terms = terms.assign(unlinked=~terms.concept.isin(linked))
    terms = terms.sort_values(["unlinked", "concept", "term"], ignore_index=True)
    return terms[["term", "concept"]], links


def _links(rows: pd.DataFrame, keys: pd.Index) -> pd.DataFrame:
    """Ties concepts to the cohort's codes. A code of no known kind is tried as each kind."""
    coded = rows.dropna(subset=["concept", "code"])
    known_kinds = _known_kinds(coded)
    frames = []
    for kind in KINDS:
        candidates = coded[known_kinds.fillna(kind) == kind]
        kinds = pd.Series(kind, candidates.index, dtype="string")
        candidate_keys = code_keys(kinds, candidates.system, candidates.code)
        frames.append(pd.DataFrame({"concept": candidates.concept, "code": candidate_keys}))
    links = pd.concat(frames).astype("string")
    links = links[links.code.isin(keys)]
    return links.drop_duplicates().sort_values(["concept", "code"], ignore_index=True)


def _known_kinds(coded: pd.DataFrame) -> pd.Series:
    """Gives the kind of each row's code, where the row says it or the code shows it."""
    is_icd9 = coded.system.str.upper().str.replace("-", "").str.startswith("ICD9").fillna(False)
    # An ICD-9 code's kind shows in its stem: 42.81 is a procedure, and 428.1 a diagnosis.
    has_two_digit_stem = coded.code.str.contains(r"^\d\d(?:\.|$)")
    kind_by_stem = has_two_digit_stem.map({True: "procedure", False: "diagnosis"})
    return coded.kind.str.lower().fillna(kind_by_stem.where(is_icd9))


def _useful_terms(rows: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Keeps one row for each pair of a term and a concept, apart from terms that would match everywhere."""
    terms = rows.dropna(subset=["term", "concept"]).drop_duplicates(["term", "concept"])
    # Matching ignores letter case, so "AS" (aortic stenosis) would mark every "as".
    trivial = terms.term.str.lower().str.fullmatch(_COMMON_WORD_OR_NUMBER)
    trivial |= terms.term.str.lower().isin(_GENERIC_TERMS)
    if trivial.any():
        reading.dropped["lexicon: term is a common word or a number"] += int(trivial.sum())
    return terms[~trivial]


def _read_table(path: Path, reading: Reading) -> pd.DataFrame:
    table = Table.of(path, "lexicon", reading)
    term_column, concept_column = table.pick(["term", "label"], ["concept", "cui", "id"])

    def convert(chunk: Chunk) -> dict[str, object]:
        columns: dict[str, object] = {"term": chunk.text(term_column), "concept": chunk.ids(concept_column)}
        for name in _LINK_COLUMNS:
            columns[name] = chunk.codes(name)
        return columns

    rows = table.frame(convert, [term_column, concept_column], _LINK_COLUMNS)
    # An ontology's cross-reference, such as ICD9CM:428.0, is a system and a code.
    xref = rows.xref.str.extract(_CROSS_REFERENCE)
    rows = rows.assign(system=rows.system.fillna(xref.system), code=rows.code.fillna(xref.code))
    return rows[_COLUMNS]


def _read_mrconso(path: Path, reading: Reading) -> pd.DataFrame:
    """Reads the English terms that UMLS does not suppress."""
    rows = []
    try:
        with open_lines(path, reading.options.encoding) as lines:
            for number, line in enumerate(filter(str.strip, lines), 1):
                fields = line.split("|")
                reading.rows["lexicon"] += 1
                if len(fields) <= _SUPPRESS_FIELD:
                    raise InputError(f"{path}, line {number}: {len(fields)} fields, where MRCONSO.RRF has 18.")
                if fields[_LANGUAGE_FIELD] != "ENG" or fields[_SUPPRESS_FIELD] != "N":
                    reading.dropped["lexicon: not English, or suppressed"] += 1
                    continue
                kind = None  # UMLS does not say.
                system = _SYSTEM_OF_SOURCE.get(fields[_SOURCE_FIELD])
                code = fields[_CODE_FIELD] if system else None
                rows.append((fields[_TERM_FIELD], fields[_CONCEPT_FIELD], kind, system, code))
    except OSError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
    return pd.DataFrame(rows, columns=_COLUMNS, dtype="string")
