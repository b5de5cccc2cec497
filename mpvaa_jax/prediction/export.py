"""A predictor's folder that is fit to share."""

import dataclasses

import numpy as np

from mpvaa_jax.embedding.export import write_export
from mpvaa_jax.embedding.saving import check_new_folder, new_folder
from mpvaa_jax.files import PathLike
from mpvaa_jax.prediction.folder import PREDICTOR_FILE, PredictorFolder
from mpvaa_jax.prediction.predictor import UNKNOWN_PATIENTS, Predictor

_CARD = """# MPVAA predictor

A calibrated head for the {kind} label "{label}", on the model in `model/`. `mpvaa_jax.restore_predictor(folder)`
opens it. `model/README.md` says what that model holds, and is to be read before you share this folder.

The head was fitted before the model's rare codes and extreme values were left out, so its predictions have changed,
and its test metrics are not included. Score it with `mpvaa eval` on patients that it was not fitted on. This folder
does not say who those are.
"""


def export_predictor(predictor: Predictor, out: PathLike, min_patients: int) -> Predictor:
    """Writes a predictor with its model exported, and without the hashes of its patients and records."""
    target = check_new_folder(out)
    description = dataclasses.replace(predictor.description, test={}, records="", identity="")
    with new_folder(target, last=PREDICTOR_FILE) as path:
        folder = PredictorFolder(path)
        write_export(predictor.model, path / folder.model_path.name, min_patients, synthetic=description.synthetic)
        folder.write_head(predictor.head, np.array([UNKNOWN_PATIENTS], np.uint64), description)
        (path / "README.md").write_text(_CARD.format(kind=predictor.head.kind.name, label=description.label))
        restored = Predictor.restore(path)
    model = dataclasses.replace(restored.model, path=str(PredictorFolder(target).model_path))
    return dataclasses.replace(restored, model=model, path=str(target))
