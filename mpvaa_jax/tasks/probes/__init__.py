"""Probes: the small models that are fitted on a method's vectors to predict a task's labels.

Every method gets the same scalings and penalties, and validation cases choose among them.
"""

__all__: list[str] = []
