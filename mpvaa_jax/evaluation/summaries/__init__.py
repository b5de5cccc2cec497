"""The floors that see every event that the model sees: `summaries`, `summaries-gbm` and `forecast`.

`ledger.py` counts and describes the events in any stretch of a record, and `columns.py` says which keys have a column.
`histories.py` makes summaries of those, `futures.py` samples what followed some histories, and `forecast.py` fits the
ridge from the one to the other.
"""

__all__: list[str] = []
