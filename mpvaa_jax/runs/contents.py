"""Reads the small files of a run folder, and refuses a damaged one by name."""

import io
import json
from typing import Any, Literal, TypeVar

import pandas as pd
import pydantic
from etils import epath

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.splitfile import PARTS

T = TypeVar("T")


class _LogRecord(pydantic.BaseModel, extra="allow"):
    """A line of metrics.jsonl."""

    __pydantic_extra__: dict[str, float]
    step: pydantic.StrictInt
    phase: str


class _Source(pydantic.BaseModel):
    """What is relied on in patients/source.json."""

    path: str | None = None
    fingerprint: dict[Literal["patients", "visits", "codes", "labs", "other events", "notes", "spans", "vectors"], str]


def damaged_file(path: epath.Path, problem: str) -> InputError:
    """Words the error for a file whose content is wrong."""
    return InputError(f"{path} is damaged ({problem}). Put back a good copy.")


def _first_problem(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def validate(path: epath.Path, content: Any, kind: type[T]) -> T:
    """Checks that what a JSON file holds has the shape of a type."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(content)
    except pydantic.ValidationError as error:
        raise damaged_file(path, _first_problem(error)) from None


def check_source(path: epath.Path, content: Any) -> None:
    """Checks the content of patients/source.json."""
    validate(path, content, _Source)


def read_parts(path: epath.Path) -> dict[str, str]:
    """Reads from patients/split.csv the part that each patient is in, by id."""
    try:
        table = pd.read_csv(io.BytesIO(path.read_bytes()), dtype=str, keep_default_na=False)
    except ValueError:
        raise damaged_file(path, "it is not a table") from None
    has_columns = "patient_id" in table and "part" in table
    if not has_columns or not table.part.isin(PARTS).all():
        raise damaged_file(path, f"each row needs a patient_id, and a part among {PARTS}")
    return dict(zip(table.patient_id, table.part, strict=True))


def read_log(path: epath.Path) -> list[dict[str, Any]]:
    """Reads each line of metrics.jsonl as a record of `step`, `phase` and the numbers that were logged."""
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            _LogRecord.model_validate_json(line)
        except pydantic.ValidationError as error:
            raise InputError(
                f"{path} is truncated or damaged at line {number} ({_first_problem(error)}). "
                "Delete that line: the file is a log, and the model does not depend on it."
            ) from None
        records.append(json.loads(line))
    return records
