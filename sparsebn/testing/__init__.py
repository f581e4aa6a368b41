"""Tools for testing a batch norm, this one or any other."""

from sparsebn.testing.reference import Reference, reference_batch_norm

__all__ = ["Reference", "reference_batch_norm"]
