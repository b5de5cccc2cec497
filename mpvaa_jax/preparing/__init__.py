"""Writes a folder of records as a store, without ever holding all of it in memory. Nothing here needs JAX.

1. `spool` copies the columns that the format's reader wants, with each row's patient, visit and note.
2. `sharding` has DuckDB divide the patients among shards, and sort the rows by shard.
3. `tables` gives one shard's rows to the ordinary reader, so a store follows the same rules as a folder.
4. `steps` runs these, and goes on from wherever they were interrupted. `totals` then describes the whole store.
"""
