"""The package's public names, and its imports. `make lint` checks the layers."""

import graphlib
import importlib

import grimp
import pytest

RELEASED = {
    "mpvaa_jax": "Cohort Config DataWarning Explanation InputError Model PatientEmbedder TrainingError evaluate "
    "explain export load_config load_embeddings next_diagnoses read reconstruction_score restore similar train",
    "mpvaa_jax.cli": "main",
    "mpvaa_jax.embedding": "Batches Model",
    "mpvaa_jax.model": "GCN MPVAA Encoder MixedPooling MultiHeadAttention MultiViewDecoder attend",
    "mpvaa_jax.records": "Cohort",
    "mpvaa_jax.splits": "PARTS split_patients",
    "mpvaa_jax.views": "Batch Edges Vocabulary",
}


@pytest.mark.parametrize("package", RELEASED)
def test_every_released_name_imports_from_where_it_did(package):
    module = importlib.import_module(package)
    names = RELEASED[package].split()
    assert set(names) <= set(module.__all__)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert not hasattr(module, "no_such_name")


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("mpvaa_jax", cache_dir=None)
    # The one exception: `Cohort.from_frames` loads the readers when it is called.
    graph.remove_import(importer="mpvaa_jax.records.cohort", imported="mpvaa_jax.readers.sources")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("mpvaa_jax.errors") < order.index("mpvaa_jax.api")
