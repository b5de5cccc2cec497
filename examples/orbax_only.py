"""Reads a run's stored embeddings with Orbax alone: python examples/orbax_only.py RUN"""

import json
import sys
from pathlib import Path

import orbax.checkpoint as ocp

folder = Path(sys.argv[1]).resolve() / "patients" / "embeddings"
step = max(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
item = ocp.StandardCheckpointer().restore(folder / str(step))
ids = json.loads(item["patient_ids"].tobytes())
vectors = item["vectors"]
print(
    f"{len(ids)} patients, width {vectors.shape[1]}, from step {step}; mpvaa_jax imported: {'mpvaa_jax' in sys.modules}"
)
print(ids[0], vectors[0, 0])
