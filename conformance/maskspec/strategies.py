"""Hypothesis strategies for your own property tests."""

from maskspec_spec.cases import Case
from maskspec_strategies.batches import PackedBatch, PaddedBatch
from maskspec_strategies.hardware import laid_out
from maskspec_strategies.picking import EDGE_SIZES
from maskspec_strategies.public import (
    cases,
    devices,
    dtypes,
    layouts,
    model_batches,
    packed_documents,
    padded_batches,
    ragged_batches,
    sizes,
)

__all__ = [
    "EDGE_SIZES",
    "Case",
    "PackedBatch",
    "PaddedBatch",
    "cases",
    "devices",
    "dtypes",
    "laid_out",
    "layouts",
    "model_batches",
    "packed_documents",
    "padded_batches",
    "ragged_batches",
    "sizes",
]
