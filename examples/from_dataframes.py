"""Embeds patients held in DataFrames: python examples/from_dataframes.py RUN"""

import sys

import pandas as pd

import mpvaa_jax as mpvaa

visits = pd.DataFrame(
    {
        "patient_id": ["a", "a", "b"],
        "visit_id": ["a1", "a2", "b1"],
        "start": pd.to_datetime(["2021-01-05", "2021-06-20", "2022-03-14"]),
        "age": [71, 72, 45],
        "gender": ["F", "F", "M"],
    }
)
codes = pd.DataFrame(
    {
        "visit_id": ["a1", "a2", "a2", "b1"],
        "kind": "diagnosis",
        "system": "ICD9",
        "code": ["401.9", "401.9", "428.0", "493.90"],
    }
)

model = mpvaa.restore(sys.argv[1])
vectors = model.embed(mpvaa.Cohort.from_frames(visits, codes), at="visits")
print(vectors.iloc[:, :4])
print(f"{len(vectors)} vectors of width {model.width}")
