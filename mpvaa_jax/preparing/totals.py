"""Describes a whole store from its shards, as one reading of the folder would have."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mpvaa_jax.records.base import Records
from mpvaa_jax.records.cohort import Cohort, as_cohort
from mpvaa_jax.records.doubts import with_doubts
from mpvaa_jax.records.fingerprints import Sums, add_sums, event_digest, event_sums, main_sums
from mpvaa_jax.records.sources import finish_reading
from mpvaa_jax.records.store import files
from mpvaa_jax.records.store.joining import in_cohort_order, patient_sizes, renumbered
from mpvaa_jax.records.tables.findings import Findings
from mpvaa_jax.records.tables.folder import Folder
from mpvaa_jax.records.tables.zones import ZONES


def total_facts(store: Path, shards: int, nobody: Records, folder: Folder, doubts: Sequence[str]) -> files.Facts:
    """Adds up the shards' counts, and words the warnings of the whole reading.

    `nobody` is what the reader gave without any patient's rows. It counts the tables that every shard reads whole.
    """
    counts = {name: Counter(getattr(nobody, name)) for name in ("rows", "dropped", "timeline_only")}
    findings = Findings()
    units: dict[str, str] = {}
    warned = list(doubts)
    for number in range(shards):
        info = files.read_shard_info(files.shard_folder(store, number))
        for name, total in counts.items():
            total.update(getattr(info.facts, name))
            total.subtract(getattr(nobody, name))
        findings.add(info.findings)
        units |= info.facts.units
        warned += info.facts.doubts
    whole = dataclasses.replace(
        nobody,
        dated=info.facts.dated,
        names=findings.commonest_names(),
        units=dict(sorted(units.items())),
        zones=tuple(sorted(findings.seen.get(ZONES, ()))),
        rows=dict(counts["rows"]),
        dropped=dict(sorted((+counts["dropped"]).items())),
        timeline_only=dict(sorted(counts["timeline_only"].items())),
    )
    folder.reading.findings = findings
    whole = with_doubts(lambda: finish_reading(whole, folder))
    return dataclasses.replace(files.Facts.of(whole), doubts=tuple(dict.fromkeys([*warned, *whole.doubts])))


def write_index(store: Path, shards: int, key: str, options: dict[str, object], facts: files.Facts) -> None:
    """Lists the patients and takes the fingerprints. The folder is a store from the moment that this returns."""

    def shard(number: int) -> Cohort:
        return as_cohort(files.read_shard(files.shard_folder(store, number)), {})

    patients = in_cohort_order(patient_sizes(shard(number)) for number in range(shards))
    main: Sums = {}
    events: Sums = {}
    for number in range(shards):
        records = renumbered(shard(number), number, patients)
        main = add_sums(main, main_sums(records))
        events = add_sums(events, event_sums(records, records.stays))
    info = files.StoreInfo(
        format_version=files.STORE_VERSION,
        key=key,
        options=options,
        shards=shards,
        patients_checksum=files.write_frame(store / files.PATIENTS_FILE, patients),
        sizes={name: row_sum.rows for name, row_sum in (main | events).items()},
        fingerprint={name: row_sum.digest for name, row_sum in main.items()},
        event_fingerprint=event_digest(events, tuple(patients.patient_id[patients.visits == 0])),
        facts=facts,
    )
    files.write_json(store / files.STORE_FILE, info)
