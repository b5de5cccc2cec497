"""Turns the notes of some records into a `vectors` table, with a sentence encoder from the Hugging Face Hub.

    python examples/note_vectors.py data/records data/records/vectors.parquet

It needs the extra `names`. The encoder runs on this machine, and no note leaves it. Any model that has a
`tokenizer.json` and an `onnx/model.onnx` will do, so bring a clinical one if you can. Each vector gets the time at
which its note became known, which for a discharge summary is later than the time that it was written.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import tokenizers
from huggingface_hub import hf_hub_download

import mpvaa_jax as mpvaa

WORDS_AT_ONCE = 80
"""A small encoder reads only so much, so a longer note is the mean of its pieces."""


class Encoder:
    """Gives a text the mean of its tokens' states."""

    def __init__(self, name: str) -> None:
        onnxruntime.disable_telemetry_events()
        self.tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
        self.network = onnxruntime.InferenceSession(hf_hub_download(name, "onnx/model.onnx"))

    def states(self, text: str) -> np.ndarray:
        """Gives the state of each token, [tokens, width]."""
        tokens = self.tokenizer.encode(text, padding=None)
        offered = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        return self.network.run(
            None, {port.name: np.array([offered[port.name]]) for port in self.network.get_inputs()}
        )[0][0]

    def __call__(self, text: str) -> np.ndarray:
        """Gives a text's vector, [width]."""
        words = text.split()
        pieces = (" ".join(words[first : first + WORDS_AT_ONCE]) for first in range(0, len(words), WORDS_AT_ONCE))
        return np.concatenate([self.states(piece) for piece in pieces]).mean(axis=0)


def note_vectors(cohort: mpvaa.Cohort, encoder: Encoder, view: str) -> pd.DataFrame:
    """Makes the table, from the notes that are known."""
    notes = cohort.documents[np.isfinite(cohort.documents.time)]
    print(f"Encoding {len(notes):,} of {len(cohort.documents):,} notes. Any others wait for a discharge.")
    time = pd.to_datetime(notes.time, unit="s") if cohort.dated else notes.time
    ids = notes[["patient_id", "visit_id"]].astype("string").dropna(axis="columns", how="all")
    return ids.assign(time=time, view=view, vector=list(map(encoder, notes.text)))


def main() -> None:
    """Encodes the folder that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("records", type=Path, help="a folder of plain tables that has notes")
    parser.add_argument("out", type=Path, help="the Parquet file to write")
    parser.add_argument("--encoder", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--view", default="text")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} is there already, and would be overwritten.")
    note_vectors(mpvaa.read(args.records), Encoder(args.encoder), args.view).to_parquet(args.out, index=False)


if __name__ == "__main__":
    main()
