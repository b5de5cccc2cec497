"""Finds a table in a folder, and streams it as typed columns.

Start at `folder.py` and `table.py`. A `Folder` finds a `Table`, which is stored in one or more `Part`s and is read as
a series of `Chunk`s. A chunk gives each column as ids, text, numbers or times, with the help of `text.py`,
`numbers.py` and `dates.py`.
"""

__all__: list[str] = []
