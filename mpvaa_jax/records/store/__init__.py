"""A store: a cohort on disk, as shards of whole patients. `mpvaa_jax.preparing` writes one, and this opens it.

`files` has the layout, and `cohort` is the `Cohort` that reads them as needed.
"""
