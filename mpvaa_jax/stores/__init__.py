"""A cohort on disk, as shards of whole patients. The cache is one such shard. Nothing here needs JAX.

`layout.py` has the files, and `stored_cohort.py` reads them as needed. `preparing.py` writes a store in these steps,
without ever holding all of the records in memory, and goes on from wherever it was interrupted:

1. `spool.py` copies the columns that the format's reader wants, with each row's patient, visit and note.
2. `sharding.py` has DuckDB divide the patients among shards, and sort the rows by shard.
3. `shard_folder.py` gives one shard's rows to the ordinary reader, so a store follows the same rules as a folder.
4. `totals.py` describes the whole store.
"""
