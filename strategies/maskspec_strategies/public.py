"""Hypothesis strategies for your own property tests. They draw the cases that `check` uses."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from hypothesis import strategies as st

from maskspec_spec.batch import Batch
from maskspec_spec.cases import Case, Layout
from maskspec_spec.contracts import contract_named
from maskspec_spec.conventions import Options, PadSide, declared
from maskspec_spec.errors import check_count
from maskspec_spec.floats import FLOATS, Array
from maskspec_spec.interface import Interface
from maskspec_spec.streams import Stream
from maskspec_strategies import batches
from maskspec_strategies.backend import built, mostly_small
from maskspec_strategies.batches import LONGEST, VOCABULARY, PackedBatch, PaddedBatch
from maskspec_strategies.hardware import present_devices
from maskspec_strategies.model_cases import model_case
from maskspec_strategies.picking import EDGE_SIZES, Pick
from maskspec_strategies.recipe import LAYOUTS, Setup, recipe_for

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def _built(build: Callable[[Pick], T]) -> st.SearchStrategy[T]:
    return built(build).map(lambda drawn: drawn[1])


def sizes(*, min_size: int = 0, max_size: int = LONGEST) -> st.SearchStrategy[int]:
    """Small sizes, and `EDGE_SIZES`: either side of tile edges, 258 and 2050."""
    check_count("min_size", min_size)
    check_count("max_size", max_size, min_size)
    edges = [*(size for size in EDGE_SIZES if size < max_size), max_size]
    return mostly_small(min_size, min(min_size + 12, max_size), edges)


def padded_batches(
    *,
    min_length: int = 1,
    max_length: int = LONGEST,
    pad_side: PadSide = "any",
    pad_value: int | None = None,
    vocabulary: int = VOCABULARY,
    collisions: bool = True,
) -> st.SearchStrategy[PaddedBatch]:
    """Batches with `.tokens`, `.valid` and `.pad_value`, with full and all-pad rows among them.

    With `collisions`, real tokens may equal the pad id, so that only `valid` tells them apart.
    """
    options = Options(
        min_length=min_length, max_length=max_length, pad_side=pad_side, vocabulary=vocabulary
    )

    def build(pick: Pick) -> PaddedBatch:
        pad = pick.choice("pad", (0, 2, -1)) if pad_value is None else pad_value
        return batches.padded(pick, options, pad, collisions=collisions, least=0)

    return _built(build)


def packed_documents(**bounds: Any) -> st.SearchStrategy[PackedBatch]:
    """`padded_batches`, with the same bounds, that also have `.segment_ids`."""

    def packed(batch: PaddedBatch) -> st.SearchStrategy[PackedBatch]:
        parts = batch.tokens, batch.valid, batch.pad_value
        return _built(lambda pick: PackedBatch(*parts, batches.segments(pick, batch.valid)))

    return padded_batches(**bounds).flatmap(packed)


def ragged_batches(
    *,
    streams: int = 2,
    min_length: int = 1,
    max_length: int = LONGEST,
    vocabulary: int = VOCABULARY,
) -> st.SearchStrategy[list[tuple[Array, ...]]]:
    """Lists of rows, each a tuple of `streams` equally long arrays of ids."""
    options = Options(
        streams=streams, min_length=min_length, max_length=max_length, vocabulary=vocabulary
    )
    return _built(lambda pick: batches.ragged(pick, options))


def dtypes() -> "st.SearchStrategy[torch.dtype]":
    """torch's float32, float64, bfloat16 and float16."""
    import torch

    return st.sampled_from([getattr(torch, name) for name in FLOATS])


def devices(*, meta: bool = False) -> st.SearchStrategy[str]:
    """Every device present. `meta` adds one that shows an ignored `device` on any machine."""
    return st.sampled_from([*present_devices(), *(["meta"] if meta else [])])


def layouts() -> st.SearchStrategy[Layout]:
    """Memory layouts, for `laid_out`."""
    return st.sampled_from(LAYOUTS)


def cases(contract: str, **options: Any) -> st.SearchStrategy[Case]:
    """A contract's cases, under the options of `check`. `.arguments` holds the NumPy inputs."""
    found = contract_named(contract)
    chosen = declared(found.options, options)
    takes = dict.fromkeys(name for name in found.optional if name != "device")
    build, _ = recipe_for(contract, Setup(chosen, takes, found.default_dtypes(chosen)))
    return _built(build)


def model_batches(
    streams: Mapping[str, Stream], *, max_length: int = 300, pad_side: PadSide = "any"
) -> st.SearchStrategy[Batch]:
    """The batches of `audit`: `.values` by stream, with `.valid` and `.segment_ids`."""
    check_count("max_length", max_length, 1)
    interface = Interface(streams, dict.fromkeys(("valid", "segment_ids")), pad_side=pad_side)
    return _built(lambda pick: model_case(pick, interface, max_length).batch)
