"""Finds a table in a folder, and streams it as typed columns.

A `Folder` finds a `Table`, which is stored in one or more `Part`s and is read as a series of `Chunk`s. A part's rows
come from `delimited.py` or `typed.py`. A chunk gives each column as ids, text, numbers or times, with the help of
`text.py`, `numbers.py` and `dates.py`.
"""
