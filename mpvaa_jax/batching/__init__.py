"""Cuts, histories, graphs and packing: from an encoded cohort to arrays of a fixed shape. It needs no JAX."""

__all__: list[str] = []
