"""Predicts the labels of one split of a MEDS data set, as MEDS-DEV asks a model to."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

from mpvaa_jax.cli import main as mpvaa


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictor")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("labels", type=Path, help="a folder of MEDS label files")
    parser.add_argument("split", help="such as held_out")
    parser.add_argument("out")
    args = parser.parse_args()

    splits = pd.read_parquet(args.dataset / "metadata" / "subject_splits.parquet")
    labels = pd.concat(pd.read_parquet(file) for file in sorted(args.labels.rglob("*.parquet")))
    labels = labels[labels.subject_id.isin(splits.subject_id[splits.split == args.split])]
    if labels.empty:
        parser.error(f"No label is of the split {args.split!r}. The splits are {', '.join(splits.split.unique())}.")
    with tempfile.TemporaryDirectory() as scratch:
        asked = Path(scratch) / "labels.parquet"
        labels.to_parquet(asked, index=False)
        status = mpvaa(["predict", args.predictor, "--data", str(args.dataset), "--at", str(asked), "--out", args.out])
    raise SystemExit(status)


if __name__ == "__main__":
    main()
