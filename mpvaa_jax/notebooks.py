"""How objects show themselves in a notebook."""

import html
from collections.abc import Mapping


def facts_html(title: str, facts: Mapping[str, object]) -> str:
    """Makes a table of the facts that are not empty, with all text escaped."""
    texts = {name: f"{fact:,}" if isinstance(fact, int) else str(fact) for name, fact in facts.items() if fact}
    row = '<tr><th style="text-align: left">{}</th><td style="text-align: left">{}</td></tr>'
    rows = "".join(row.format(html.escape(name), html.escape(text)) for name, text in texts.items())
    return f"<b>{html.escape(title)}</b><table>{rows}</table>"
