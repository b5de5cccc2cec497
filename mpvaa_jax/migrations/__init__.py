"""Opens what earlier releases stored. Nothing outside this package knows an old layout or an old spelling.

docs/runs.md and docs/scale.md list the format versions.
"""
