"""Reads a table that says which patients are for training, validation and test."""

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.formats.plain import one_of
from mpvaa_jax.records.tables.table import Table

PARTS = ("train", "validation", "test")
_SPELLINGS: dict[str, str | None] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "tuning"), "validation"),
    **dict.fromkeys(("test", "held_out"), "test"),
}


def read_split(table: Table) -> dict[str, str]:
    who, part = table.pick(["patient_id", "subject_id"], ["split", "part"])
    rows = table.frame(
        lambda chunk: {
            "who": chunk.required_ids(who),
            "part": one_of(chunk, part, _SPELLINGS, "train, validation or test"),
        },
        [who, part],
    )
    rows = rows.dropna().drop_duplicates()
    if rows.who.duplicated().any():
        raise InputError(f"The split puts patient {rows.who[rows.who.duplicated()].iloc[0]!r} in two parts.")
    return dict(zip(rows.who, rows.part, strict=True))
