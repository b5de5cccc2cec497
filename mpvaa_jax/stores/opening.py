"""Opens a folder of records: as a store, from the cache, or by reading it."""

import dataclasses
import functools
import os

from mpvaa_jax.config import DataConfig
from mpvaa_jax.readers.doubts import repeat_doubts, with_doubts
from mpvaa_jax.readers.sources import local_folder, read_records, with_absolute_paths
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.stores.cache import cached
from mpvaa_jax.stores.stored_cohort import is_store, open_store


def read_folder(path: str | os.PathLike[str], options: DataConfig) -> Cohort:
    """Reads a data set in any format, through the cache unless `options.cache` is false, or opens a store."""
    root = local_folder(path)
    options = with_absolute_paths(options)
    if is_store(root):
        store = open_store(root, options)
        repeat_doubts(store)
        return store
    read = functools.partial(with_doubts, functools.partial(read_records, root, options))
    records = cached(root, options, read) if options.cache else read()
    repeat_doubts(records)
    return dataclasses.replace(records, origin={"path": str(root), "options": dataclasses.asdict(options)})
