"""Subtypes of patients. `finding.py` is the place to start.

`partitions.py` divides the vectors and measures each division, against the records of `shuffling.py` among others.
`traits.py` says what sets each cluster apart, and `page.py` writes the files.
"""

__all__: list[str] = []
