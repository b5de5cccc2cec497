"""The timeline network of format 2, which forecast fixed horizons. It runs stored models, and cannot train.

It counts its commonest tokens, the *targets*, in a table. A *column* of that is a target, or a knot of one that is a
measure.
"""

__all__: list[str] = []
