"""Describes a whole store from its shards, as one reading of the folder would have."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from mpvaa_jax.readers.doubts import with_doubts
from mpvaa_jax.readers.sources import finish_reading
from mpvaa_jax.readers.tables.findings import Findings
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.tables.zones import ZONES
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.fingerprints import digests, table_sums
from mpvaa_jax.records.schema import Description, in_cohort_order
from mpvaa_jax.stores import layout


def describe_whole(store: Path, shards: int, nobody: Cohort, folder: Folder, doubts: Sequence[str]) -> Description:
    """Adds up the shards' counts, and words the warnings of the whole reading.

    `nobody` is what the reader gave without any patient's rows. It counts the tables that every shard reads whole.
    """
    counts = {name: Counter(getattr(nobody, name)) for name in ("rows", "dropped", "timeline_only")}
    findings = Findings()
    units: dict[str, str] = {}
    warned = list(doubts)
    for number in range(shards):
        info = layout.read_shard_info(layout.shard_folder(store, number))
        for name, total in counts.items():
            total.update(getattr(info.description, name))
            total.subtract(getattr(nobody, name))
        findings.add(info.findings)
        units |= info.description.units
        warned += info.description.doubts
    whole = dataclasses.replace(
        nobody,
        dated=info.description.dated,
        names=findings.commonest_names(),
        units=dict(sorted(units.items())),
        zones=tuple(sorted(findings.seen.get(ZONES, ()))),
        rows=dict(counts["rows"]),
        dropped=dict(sorted((+counts["dropped"]).items())),
        timeline_only=dict(sorted(counts["timeline_only"].items())),
    )
    folder.reading.findings = findings
    whole = with_doubts(lambda: finish_reading(whole, folder))
    return dataclasses.replace(Description(**whole.described()), doubts=tuple(dict.fromkeys([*warned, *whole.doubts])))


def write_index(store: Path, shards: int, key: str, options: dict[str, object], description: Description) -> None:
    """Lists the patients and takes the fingerprints. The folder is a store from the moment that this returns."""
    listed = []
    sums = []
    sizes = Counter[str]()
    for number in range(shards):
        shard = layout.read_shard(layout.shard_folder(store, number))
        columns = {"shard": number, "visits": shard.visit_counts, "rows": shard.row_counts}
        listed.append(shard.patients[["patient_id"]].assign(**columns))
        sums.append(table_sums(shard.tables))
        sizes.update(shard.sizes)
    index = pd.concat(listed)
    info = layout.StoreInfo(
        format_version=layout.STORE_VERSION,
        key=key,
        options=options,
        shards=shards,
        patients_checksum=layout.write_index(store, in_cohort_order(index, index.visits > 0)),
        sizes=dict(sizes),
        fingerprint=digests(sums),
        description=description,
    )
    layout.write_json(store / layout.STORE_FILE, info)
