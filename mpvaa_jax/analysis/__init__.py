"""Questions to ask of a trained model or of a cohort.

- `neighbours`: which patients or codes are alike?
- `attribution`: which codes, visits and views drive a score? `explained` says what the score is, `shapley` does the
  estimate, and `page` draws it with `lanes` and `insides`.
- `subtypes`: which groups do the patients fall into?
- `scores`: which diagnoses come next, and how unusual is a record?
- `site`: how would a model read another site's records?
- `inspection`: what does a cohort hold? It needs no model, and so this file must import nothing that loads JAX.
"""

__all__: list[str] = []
