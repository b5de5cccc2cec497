"""Reads FHIR R4, as the NDJSON files of a bulk export or as bundles."""

from mpvaa_jax.readers.formats.fhir.files import resource_files
from mpvaa_jax.readers.formats.fhir.reader import read_folder

__all__ = ["read_folder", "resource_files"]
