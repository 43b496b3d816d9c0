"""Adapters for torch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from maskspec.peers.peer import FEW_SHAPES, SILENT_ON_EMPTY_ROWS, Peer


def on(backend: Any, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With no other back end to fall back on, so that a row is about the one that it names."""
    chosen: Callable[..., Tensor] = sdpa_kernel(backend)(kernel)
    return chosen


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return sdpa(q, k, v, is_causal=True)


def masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return sdpa(q, k, v, attn_mask=mask.to(q.dtype) if mask.is_floating_point() else mask)


def grouped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


def varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, window: int | None = None) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    longest, reach = int(cu_seqlens.diff().max()), -1 if window is None else window - 1
    return varlen_attn(q, k, v, cu_seqlens, cu_seqlens, longest, longest, window_size=(reach, 0))


def with_the_square_mask(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    mask = nn.Transformer.generate_square_subsequent_mask(q.shape[2], q.device)
    return sdpa(q, k, v, attn_mask=mask)


def multihead(need_weights: bool) -> Callable[..., Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Any:
        _, heads, _, size = q.shape
        layer = nn.MultiheadAttention(heads * size, heads, bias=False, batch_first=True).to(q)
        identity = torch.eye(heads * size)
        layer.load_state_dict(
            {"in_proj_weight": identity.repeat(3, 1), "out_proj.weight": identity}
        )
        inputs = (part.transpose(1, 2).flatten(2) for part in (q, k, v))
        blocked = mask.expand(-1, heads, -1, -1).flatten(0, 1)
        output: Tensor = layer(*inputs, attn_mask=blocked, need_weights=need_weights)[0]
        return output.unflatten(2, (heads, size)).transpose(1, 2)

    return attend


def flex(q: Tensor, k: Tensor, v: Tensor) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    shape = q.shape[2], k.shape[2]
    mask = create_block_mask(lambda b, h, query, key: key <= query, None, None, *shape, q.device)
    return flex_attention(q, k, v, block_mask=mask)


def peers() -> Iterator[Peer]:
    square = nn.Transformer.generate_square_subsequent_mask
    yield Peer("generate_square_subsequent_mask", "causal_mask", square)
    backends = {"math": SDPBackend.MATH, "flash": SDPBackend.FLASH_ATTENTION}
    if torch.cuda.is_available():
        backends |= {
            "efficient": SDPBackend.EFFICIENT_ATTENTION,
            "cuDNN": SDPBackend.CUDNN_ATTENTION,
        }
    for name, backend in backends.items():
        yield Peer(
            f"SDPA {name}, is_causal", "attention", on(backend, causal), {"align": "top_left"}
        )
        yield Peer(f"SDPA {name}, bool mask", "attention", on(backend, masked), {"form": "keep"})
        yield Peer(f"SDPA {name}, float mask", "attention", on(backend, masked))
    name = "SDPA, float32 generate_square_subsequent_mask"
    yield Peer(
        name,
        "attention",
        with_the_square_mask,
        {"align": "square"},
        outside_its_docs="its docs ask for a mask in the query's dtype",
    )
    limits: dict[str, Any] = {"grouped_heads": True}
    yield Peer("SDPA, enable_gqa", "attention", grouped, {"align": "top_left"}, limits)
    yield Peer("varlen_attn", "varlen_attention", varlen, limits={"grouped_heads": False})
    for weights in (True, False):
        name = f"MultiheadAttention, need_weights={weights}"
        yield Peer(
            name, "attention", multihead(weights), {"form": "block"}, {}, SILENT_ON_EMPTY_ROWS
        )
    if torch.__version__ >= "2.6":
        # It is traced for each new shape and dtype, and has no backward pass on a CPU.
        limits = {
            "gradients": False,
            "dtypes": ["float32"],
            "layouts": ["contiguous"],
            **FEW_SHAPES,
        }
        yield Peer("flex_attention", "attention", flex, {"align": "top_left"}, limits)
