"""Says which rows of which table each FHIR resource gives. Values stay as they are written."""

import base64
import calendar
import email.message
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpvaa_jax.readers.tables.typed import PLACE

Row = dict[str, Any]
_EVERY_ROW = [PLACE, "patient_id", "visit_id", "left_out"]
_TIMED = [*_EVERY_ROW, "time", "entered"]
_CODING = ["system", "code", "name"]
COLUMNS = {
    "patient": [*_EVERY_ROW, "gender", "birth", "death"],
    "encounter": [*_EVERY_ROW, "start", "end", "class", "part_of", "disposition"],
    "condition": [*_TIMED, *_CODING],
    "procedure": [*_TIMED, *_CODING],
    "medications": [*_TIMED, *_CODING, "medication"],
    "observation": [*_TIMED, *_CODING, "number", "value", "unit", "low", "high"],
    "documentreference": [*_TIMED, "note_id", "text", "is_summary"],
    "medication": ["medication", "ingredient", *_CODING],
    "resources": ["left_out"],
}
"""`medications` has the orders, doses and vaccines, `medication` the drugs they name, and `resources` all the rest."""
_SYSTEMS = {
    r"icd-?10": "ICD10",
    r"icd-?9": "ICD9",
    r"snomed": "SNOMED",
    r"loinc": "LOINC",
    r"rxnorm": "RXNORM",
    r"\bndc$": "NDC",
    r"\bcpt$": "CPT4",
    r"hcpcs": "HCPCS",
    r"\bcvx$": "CVX",
}
"""What the URL of each well-known system holds. Of several codings, that of the earliest here is taken."""
_NEVER_HAPPENED = {
    "entered-in-error", "refuted", "cancelled", "not-done", "not-taken", "declined", "draft", "planned", "intended",
    "preparation",
}  # fmt: skip
_DISCHARGE_SUMMARY = "18842-5"
_CAUSE_OF_DEATH = "69453-9"


def at(node: Any, *paths: str) -> Any:
    """Gives the value at the first of some dotted paths that has one. Of a list, it takes the first item."""
    for path in paths:
        found = node
        for name in path.split("."):
            found = found.get(name)
            if isinstance(found, list):
                found = next(iter(found), None)
            if found is None:
                break
        else:
            return found
    return None


class Resource(NamedTuple):
    """A resource, and the ids of its bundle's entries by their full URLs."""

    content: dict[str, Any]
    local_ids: dict[str, str]

    def id_of(self, reference: str | None, kind: str) -> str | None:
        """Gives the id that a reference names, unless it is a search or is of another type."""
        if not reference or reference in self.local_ids:
            return self.local_ids.get(reference or "")
        found = re.fullmatch(rf"(?:urn:uuid:|(?:[^?]*/)?{kind}/)([^/?]+)(?:/_history/.*)?", reference)
        return found[1] if found else None


@functools.cache
def _system(url: str) -> tuple[int, str]:
    """Ranks and names a coding system. One that is not well known is named by the end of its URL."""
    for rank, (pattern, name) in enumerate(_SYSTEMS.items()):
        if re.search(pattern, url.lower()):
            return rank, name
    return len(_SYSTEMS), re.split("[:/]", url.rstrip("/"))[-1]


def _coding(concept: dict[str, Any] | None) -> Row:
    """Picks one coding of a concept. Without any, its text is its code."""
    concept = concept or {}
    codings = [coding for coding in concept.get("coding", ()) if "code" in coding]
    if not codings:
        return dict.fromkeys(("code", "name"), concept.get("text"))
    best = min(codings, key=lambda coding: _system(coding.get("system", "")))
    name = best.get("display") or concept.get("text")
    return {"system": _system(best.get("system", ""))[1], "code": best["code"], "name": name}


def _whole_date(written: str | None, *, middle: bool = False) -> str | None:
    """Completes a year or a month with its last day, by which it is surely known, or with its middle."""
    parts = re.fullmatch(r"(\d{4})(?:-(\d\d))?", written or "")
    if not parts:
        return written
    if middle:
        return f"{written}-15" if parts[2] else f"{written}-07-01"
    year = int(parts[1])
    month = int(parts[2] or 12)
    return f"{year:04}-{month:02}-{calendar.monthrange(year, month)[1]}"


def _times(content: dict[str, Any], happened: str, entered: str = "") -> Row:
    """Each argument lists paths, of which the first that has a value counts."""
    time, entry = (_whole_date(at(content, *paths.split())) for paths in (happened, entered))
    return {"time": time or entry, "entered": entry}


def _patient(resource: Resource) -> Iterator[Row]:
    content = resource.content
    yield {
        "patient_id": content["id"],
        "gender": content.get("gender"),
        "birth": _whole_date(content.get("birthDate"), middle=True),
        "death": _whole_date(content.get("deceasedDateTime")),
    }


def _encounter(resource: Resource) -> Iterator[Row]:
    content = resource.content
    # MIMIC's class says how an admission began, and only its identifier that it is one.
    is_admission = (at(content, "identifier.system") or "").endswith("/encounter-hosp")
    yield {
        "visit_id": content["id"],
        "start": _whole_date(at(content, "period.start")),
        "end": _whole_date(at(content, "period.end")),
        "class": "IMP" if is_admission else content.get("class", {}).get("code"),
        "part_of": resource.id_of(at(content, "partOf.reference"), "Encounter"),
        "disposition": at(content, "hospitalization.dischargeDisposition.coding.code"),
    }


def _looking_back(content: dict[str, Any], recorded: str, began: str) -> Row:
    """What began long before may be told later. So its start stands in only if neither an entry nor a visit does."""
    has_visit = at(content, "encounter", "context") is not None
    return _times(content, recorded if has_visit else f"{recorded} {began}")


def _condition(resource: Resource) -> Iterator[Row]:
    content = resource.content
    yield _coding(content.get("code")) | _looking_back(content, "recordedDate", "onsetDateTime onsetPeriod.start")


def _procedure(resource: Resource) -> Iterator[Row]:
    yield _coding(resource.content.get("code")) | _times(resource.content, "performedDateTime performedPeriod.start")


def _drugs(resource: Resource, content: dict[str, Any]) -> Iterator[Row]:
    """Lists what a Medication stands for: its code, or else its ingredients."""
    if "code" in content or "ingredient" not in content:
        yield _coding(content.get("code"))
        return
    for ingredient in content["ingredient"]:
        reference = resource.id_of(at(ingredient, "itemReference.reference"), "Medication")
        yield _coding(ingredient.get("itemCodeableConcept")) | {"ingredient": reference}


def _medication(resource: Resource) -> Iterator[Row]:
    return (row | {"medication": resource.content["id"]} for row in _drugs(resource, resource.content))


def _use_of_drug(resource: Resource) -> Iterator[Row]:
    content = resource.content
    happened = "effectiveDateTime effectivePeriod.start"
    times = _times(content, f"authoredOn whenHandedOver whenPrepared occurrenceDateTime {happened}", "recorded")
    if content["resourceType"] == "MedicationStatement":
        times = _looking_back(content, "dateAsserted", happened)
    if content.get("doNotPerform") or (at(content, "dosage.method.coding.code") or "").startswith("Not "):
        times["left_out"] = "not a drug that was given"
    reference = at(content, "medicationReference.reference")
    contained = [inner for inner in content.get("contained", ()) if f"#{inner.get('id')}" == reference]
    if contained:
        yield from (row | times | {"medication": row.get("ingredient")} for row in _drugs(resource, contained[0]))
    else:
        coding = _coding(at(content, "medicationCodeableConcept", "vaccineCode"))
        yield coding | times | {"medication": resource.id_of(reference, "Medication")}


def _result(part: dict[str, Any]) -> Row:
    number = at(part, "valueQuantity.value", "valueInteger")
    words = at(part, "valueString", "valueBoolean")
    if "valueCodeableConcept" in part:
        words = at(_coding(part["valueCodeableConcept"]), "name", "code")
    comparator = at(part, "valueQuantity.comparator")
    if comparator:
        words = f"{comparator}{float(number):g}"
        number = None
    limits = {end: at(part, f"referenceRange.{end}.value") for end in ("low", "high")}
    return {"number": number, "value": words, "unit": at(part, "valueQuantity.code", "valueQuantity.unit")} | limits


def _observation(resource: Resource) -> Iterator[Row]:
    """A panel gives a row for each component, and one for itself only if it has a value."""
    content = resource.content
    times = _times(content, "effectiveDateTime effectiveInstant effectivePeriod.end effectivePeriod.start", "issued")
    parts = list(content.get("component", ()))
    if not parts or any(name.startswith("value") for name in content):
        parts.insert(0, content)
    for part in parts:
        row = _coding(part.get("code")) | _result(part) | times
        yield row | ({"left_out": "not a finding in life"} if row["code"] == _CAUSE_OF_DEATH else {})


def _document(resource: Resource) -> Iterator[Row]:
    """A note may be dated when it was begun, so it also waits for the end of the care that it describes."""
    content = resource.content
    kind = _coding(content.get("type"))
    is_summary = kind["code"] == _DISCHARGE_SUMMARY or "discharge" in (kind["name"] or "").lower()
    row = _times(content, "context.period.end", "date") | {"note_id": content.get("id"), "is_summary": is_summary}
    for item in content.get("content", ()):
        header = email.message.Message()
        header["Content-Type"] = at(item, "attachment.contentType") or "text/plain"
        data = at(item, "attachment.data")
        if data and header.get_content_type() == "text/plain":
            yield row | {"text": base64.b64decode(data).decode(header.get_content_charset("utf-8"))}
            return
    yield row | {"left_out": "no plain text inside it"}


_USES_OF_DRUGS = "MedicationRequest MedicationAdministration MedicationDispense MedicationStatement Immunization"
_TABLES: dict[str, tuple[str, Callable[[Resource], Iterator[Row]]]] = {
    "Patient": ("patient", _patient),
    "Encounter": ("encounter", _encounter),
    "Condition": ("condition", _condition),
    "Procedure": ("procedure", _procedure),
    "Observation": ("observation", _observation),
    "DocumentReference": ("documentreference", _document),
    "Medication": ("medication", _medication),
    **dict.fromkeys(_USES_OF_DRUGS.split(), ("medications", _use_of_drug)),
}


def rows_of(resource: Resource) -> Iterator[tuple[str, Row]]:
    """Yields a resource's rows, each with its table. One that must not be read says why under `left_out`."""
    content = resource.content
    kind = content["resourceType"]
    if not re.fullmatch("(?:[A-Z][a-z]+)+", kind):
        raise ValueError("The type is misspelt.")
    if kind not in _TABLES:
        yield "resources", {"left_out": f"not a type that is read ({kind})"}
        return
    table, convert = _TABLES[kind]
    statuses = {at(content, path) for path in ("status", "docStatus", "verificationStatus.coding.code")}
    encounter = at(content, "encounter.reference", "context.reference", "context.encounter.reference")
    shared = {
        "patient_id": resource.id_of(at(content, "subject.reference", "patient.reference"), "Patient"),
        "visit_id": resource.id_of(encounter, "Encounter"),
        "left_out": min((f"marked as {status}" for status in statuses & _NEVER_HAPPENED), default=None),
    }
    for number, row in enumerate(convert(resource), 1):
        place = f"{kind}/{content['id']}" + f", part {number}" * (number > 1) if "id" in content else None
        yield table, shared | row | {PLACE: place}
