"""How a task's labels are scored, one class in each file. `probed.py` serves any of the `kinds` that a file may hold.

Nothing outside this package asks which kind a task has.
"""

__all__: list[str] = []
