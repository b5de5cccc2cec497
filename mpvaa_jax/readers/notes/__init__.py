"""Words, lexicons, concepts and titles: what is looked for in notes."""

__all__: list[str] = []
