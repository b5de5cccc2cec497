"""examples/meds_dev, run as MEDS-DEV runs a model, with labels from ACES and scores from meds-evaluation."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from helpers import ROOT, environment
from sklearn.metrics import roc_auc_score

MODEL = ROOT / "examples" / "meds_dev"


def run_in(folder, command):
    """MEDS-DEV runs each command with bash in its output folder, where it has left the script."""
    folder.mkdir()
    (folder / "cmd.sh").write_text(f"set -e\n{command}\n")
    variables = environment() | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "cmd.sh"], cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    (folder / ".done").touch()


def test_meds_dev_trains_fits_and_predicts_the_held_out_split(data, tmp_path):
    dataset, labels = data / "mimic-iv-demo-meds", tmp_path / "labels"
    run_in(
        labels,
        f"aces-cli --multirun cohort_name=discharge cohort_dir=. data=sharded data.standard=meds "
        f"data.root={dataset}/data data.shard=$(expand_shards {dataset}/data) log_dir={labels}/.logs "
        f"config_path={ROOT}/tests/aces-discharge.yaml output_filepath={labels}/\\$\\{{data._prefix\\}}.parquet",
    )
    commands = yaml.safe_load((MODEL / "model.yaml").read_text())["commands"]
    names = {"dataset_dir": dataset, "labels_dir": labels, "model_dir": MODEL, "demo": True, "split": "held_out"}
    quickly = " --set train.epochs=1 train.min_steps=0 graph.steps=1 timeline.targets=64 timeline.resolution_hours=24"
    stages = [commands["unsupervised"]["train"] + quickly, *commands["supervised"].values()]
    for number, command in enumerate(stages):
        folder = tmp_path / f"stage {number}"
        run_in(folder, command.format(output_dir=folder, **names))
        names["model_initialization_dir"] = folder

    asked = pd.read_parquet(labels / "held_out")
    predicted = pd.read_parquet(folder / "predictions.parquet")
    columns = ["subject_id", "prediction_time", "boolean_value"]
    pd.testing.assert_frame_equal(predicted[columns], asked[columns])
    assert predicted.predicted_boolean_probability.nunique() == len(asked) == 18
    source = f"'predictions_path=\"{folder}/predictions.parquet\"'"
    run_in(tmp_path / "scores", f"meds-evaluation-cli {source} output_file=results.json")
    scores = json.loads((tmp_path / "scores" / "results.json").read_text())["samples_equally_weighted"]
    expected = roc_auc_score(asked.boolean_value, predicted.predicted_boolean_probability)
    assert scores["roc_auc_score"] == pytest.approx(expected)
