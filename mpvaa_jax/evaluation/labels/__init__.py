"""The kinds of label, one class in each file. To add a kind, subclass `base.Labels` in a new file.

Nothing outside this package asks which kind a task has.
"""

__all__: list[str] = []
