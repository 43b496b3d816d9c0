"""Adapters for ONNX Runtime."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import onnxruntime
from onnx import TensorProto, helper

from maskspec.peers.peer import Peer
from maskspec_spec.floats import Array


@cache
def _session(masked: bool) -> Any:
    kinds = dict.fromkeys("qkv", TensorProto.FLOAT) | ({"mask": TensorProto.BOOL} if masked else {})
    node = helper.make_node("Attention", list(kinds), ["y"], is_causal=int(not masked))
    inputs = [helper.make_tensor_value_info(name, kind, [None] * 4) for name, kind in kinds.items()]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "attention", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString())


def causal(q: Array, k: Array, v: Array) -> Any:
    return _session(False).run(None, {"q": q, "k": k, "v": v})[0]


def masked(q: Array, k: Array, v: Array, mask: Array) -> Any:
    return _session(True).run(None, {"q": q, "k": k, "v": v, "mask": mask})[0]


def peers() -> Iterator[Peer]:
    limits = {"arrays": "numpy", "dtypes": ["float32"]}
    yield Peer("Attention 23, is_causal", "attention", causal, {"align": "top_left"}, limits)
    yield Peer("Attention 23, mask", "attention", masked, {"form": "keep"}, limits)
