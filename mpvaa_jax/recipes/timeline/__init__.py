"""The causal network that gives a vector at every moment. The configs `default`, `demo` and `tpu` use it.

Data flows through `vocabulary.py`, `events.py`, `moments.py` and `rows.py` to a batch, and through `summaries.py`,
`network.py`, `decoder.py` and `readout.py` to vectors.
"""

__all__: list[str] = []
