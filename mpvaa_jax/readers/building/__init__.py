"""Turns what a reader says of its rows into a `Cohort`. Start with `builder.py`.

`patients.py`, `visits.py` and `stays.py` prepare the small tables. Each chunk of events then goes through `sorting.py`,
which asks `placing.py` for its visits and `known_times.py` for its times, and ends in `collecting.py`.
"""
