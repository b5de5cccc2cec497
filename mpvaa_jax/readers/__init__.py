"""Reads files into a `Cohort`, with one reader for each format over one table layer. Nothing here needs JAX.

`sources.py` picks a reader in `formats/`. The reader says what each row is, and hands it to a `Builder`, which applies
the rules that all formats share. `timing.py` is the rule for when a row is known.
"""
