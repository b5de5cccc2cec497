"""Subtypes of patients. `finding.py` is the place to start.

`places.py` takes the amount of each record out of its vector, with the help of the records of `shuffling.py`.
`partitions.py` divides the patients and measures each division against chance.
`traits.py` says what sets each cluster apart, and `page.py` writes the files.
"""

__all__: list[str] = []
