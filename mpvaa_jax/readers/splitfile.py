"""Reads a table that says which patients are for training, validation and test."""

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.spellings import one_of
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.records import categories

PARTS = ("train", "validation", "test")
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "tuning"), "validation"),
    **dict.fromkeys(("test", "held_out"), "test"),
}
_OTHER = "other"
_OTHER_NAMES = "The patients of these splits are test patients: {values}. To place them otherwise, set split.file."


def read_split(table: Table, *, any_name: bool = False) -> dict[str, str]:
    """Reads a split. A row without a part is skipped.

    `any_name` says whether a part may have another name, as in MEDS. Its patients are then held out for the test,
    unless another row gives them a known part. Returns one of `PARTS` for each patient id.

    Examples:
        >>> frame = pd.DataFrame({"subject_id": [7, 8], "split": ["tuning", "held_out"]})
        >>> read_split(Table.of(frame, "split"))
        {'7': 'validation', '8': 'test'}
    """
    patient_column, part_column = table.pick(["patient_id", "subject_id"], ["split", "part"])

    def convert(chunk: Chunk) -> dict[str, object]:
        spellings = _SPELLINGS
        if any_name:
            names = categories.relabel(chunk.ids(part_column), lambda labels: labels.str.lower())
            table.reading.note_odd(_OTHER_NAMES, names[~names.isin(list(_SPELLINGS)) & ~names.isna()])
            spellings = dict.fromkeys(names.categories, _OTHER) | _SPELLINGS
        return {
            "patient_id": chunk.required_ids(patient_column),
            "part": one_of(chunk, part_column, spellings, "train, validation or test"),
        }

    rows = table.frame(convert, [patient_column, part_column])
    rows = rows.dropna().drop_duplicates()
    held_out = dict.fromkeys(rows.patient_id[rows.part == _OTHER], "test")
    rows = rows[rows.part != _OTHER]
    repeated = rows.patient_id[rows.patient_id.duplicated()]
    if len(repeated):
        raise InputError(f"The split puts patient {repeated.iloc[0]!r} in two parts.")
    return held_out | dict(zip(rows.patient_id, rows.part, strict=True))
