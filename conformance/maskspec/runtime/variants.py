"""The conditions that a model is run under. Each is there for leaks that the others hide."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

from maskspec.runtime import rewrites
from maskspec.runtime.isolation import Isolation
from maskspec.runtime.modules import set_training
from maskspec.runtime.private import FunctionMode
from maskspec_spec.floats import epsilon
from maskspec_spec.tolerance import JITTER, SCALES, SHAKE


@dataclass(frozen=True)
class Condition:
    name: str
    around_call: Callable[[str], AbstractContextManager[object]] = field(
        default=nullcontext, compare=False
    )
    """Is given the type of the model's device, and entered for each call."""
    prepare: Callable[[Isolation], None] | None = field(default=None, compare=False)
    """Changes the modules, or the stand-ins for their tensors, before the first call."""
    alters: bool = False
    """It keeps the model's code paths, so a proof of the unaltered model covers it."""
    scale: float = 1
    """How much larger it makes the weights."""


Conditions = tuple[Condition, ...]
"""A mode first, then gradients on or off, then any others."""


def named(conditions: Conditions) -> str:
    return ", ".join(condition.name for condition in conditions)


def _set_mode(training: bool, isolation: Isolation) -> None:
    for root in isolation.roots:
        set_training(root, training)


EVAL = Condition("eval", prepare=partial(_set_mode, False))
TRAIN = Condition("train", prepare=partial(_set_mode, True))
AS_FOUND = Condition("as_found")
MODES = {mode.name: mode for mode in (EVAL, TRAIN, AS_FOUND)}


def _freeze(isolation: Isolation) -> None:
    for weight in isolation.weights:
        if type(weight) is nn.Parameter:  # Other kinds have no stand-in.
            weight.requires_grad_(False)


NO_GRADIENTS = Condition("no gradients", lambda _: torch.no_grad())
INFERENCE = replace(NO_GRADIENTS, around_call=lambda _: torch.inference_mode())
"""Takes its place where the audit is itself called under inference_mode. The two are equal."""
GRADIENTS = Condition("gradients on", lambda _: torch.enable_grad())
FROZEN = Condition("gradients on but weights frozen", lambda _: torch.enable_grad(), _freeze)
"""For a model that has no backward pass, or that turns its output into a NumPy array."""
COMPILED = Condition("compiled")
"""Without it, compiled code runs eagerly, since each other condition would compile it anew."""


FLOAT64 = Condition("float64", lambda _: FunctionMode(rewrites.in_float64), alters=True)
"""A leak of 1e-6 then stands far above rounding."""
NO_DROPOUT = Condition("no dropout", lambda _: FunctionMode(rewrites.without_dropout), alters=True)
"""Calls of other shapes draw other dropout masks, whatever the seed."""
STEADY_DRAWS = Condition("steady draws", lambda _: FunctionMode(rewrites.steadily), alters=True)
"""For draws that depend on the input, as those of dropout inside routed experts do."""


def _learnable(isolation: Isolation) -> list[Tensor]:
    """Beside trained weights, a frozen one is a table or a mask."""
    floats = [t for t, _ in isolation.stand_ins if t.is_floating_point() and t.numel()]
    trained = [tensor for tensor in floats if tensor.requires_grad]
    return trained or [tensor for tensor in floats if isinstance(tensor, nn.Parameter)]


def _jitter(sign: int, isolation: Isolation) -> None:
    """Move what only initialisation holds in place: a constant tensor, or a trained zero."""
    generator = torch.Generator().manual_seed(0)
    tables = [module for module in isolation.modules if isinstance(module, nn.Embedding)]
    pad_rows = {id(table.weight): table.padding_idx for table in tables}
    for weight in _learnable(isolation):
        head = weight.flatten()[:64]  # Its first cells mostly show that it is not constant.
        is_constant = bool((head == head[0]).all() and (weight == head[0]).all())
        if is_constant or (weight.requires_grad and weight.count_nonzero() < weight.numel()):
            still = weight == (head[0] if is_constant else 0)
            if (pad_row := pad_rows.get(id(weight))) is not None:
                still[pad_row] = False
            noise = torch.randn(int(still.sum()), generator=generator, device="cpu")
            weight[still] += sign * JITTER * noise.to(weight)


JITTERED = Condition("constant weights jittered", prepare=partial(_jitter, 1), alters=True)
"""Zero-initialised gates hide a missing mask."""
JITTERED_BACK = Condition(
    "constant weights jittered back", prepare=partial(_jitter, -1), alters=True
)
"""A clamped gate opens only one way."""


def _is_matrix(weight: Tensor) -> bool:
    """And not a mask of 0 and 1."""
    return weight.ndim > 1 and bool(weight.flatten()[:4096].frac().any())


def scaled(factor: float) -> Condition:
    """Peaked attention beats a weak fill, and changes what top-k keeps."""

    def scale(isolation: Isolation) -> None:
        for weight in filter(_is_matrix, _learnable(isolation)):
            weight *= factor

    return Condition(f"matrices scaled by {factor:g}", prepare=scale, alters=True, scale=factor)


PEAKED = Condition("matrices scaled until attention is peaked", alters=True, scale=SCALES[-1])
"""Stands for `scaled` by a factor that depends on the model."""


def nudged(dtype: str, tables_too: bool) -> Condition:
    """Move each weight by one rounding step, to show how far rounding alone moves the output."""

    def nudge(isolation: Isolation) -> None:
        generator, learnable = torch.Generator().manual_seed(1), set(map(id, _learnable(isolation)))
        for tensor, own_dtype in isolation.stand_ins:
            signs = _signs(tensor, generator)
            if id(tensor) in learnable:
                tensor *= 1 + signs * max(epsilon(dtype), torch.finfo(tensor.dtype).eps)
            elif tables_too and tensor.is_floating_point() and all(tensor.stride()):
                # Whole numbers in a table are a mask or a fill, and are exact.
                tensor *= 1 + signs * (tensor != tensor.round()) * torch.finfo(own_dtype).eps

    return Condition(f"nudged in {dtype} {tables_too}", prepare=nudge, alters=True)


def shaken(seed: int) -> Condition:
    """Move each matrix by far more than rounding does, which gives a router other near ties."""

    def shake(isolation: Isolation) -> None:
        generator = torch.Generator().manual_seed(seed)
        for weight in filter(_is_matrix, _learnable(isolation)):
            weight *= 1 + SHAKE * _signs(weight, generator)

    return Condition(f"shaken by seed {seed}", prepare=shake, alters=True)


def _signs(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """-1, 0 or 1 for each cell, or for each column of a large tensor."""
    cells = tensor.shape[-1:] if tensor.numel() > 2**20 else tensor.shape
    return torch.randint(-1, 2, cells, generator=generator, device="cpu").to(tensor)


def narrow_heads(modules: Iterable[nn.Module], features: int) -> Condition | None:
    """Other weights for a wide layer that gives the output's `features`: its first rows, repeated.

    So few rows still tell all its inputs apart, at a small part of the cost. None without one.
    """
    layers = (each for each in modules if type(each) is nn.Linear and "forward" not in vars(each))
    heads = [
        layer
        for layer in layers
        if features == layer.out_features >= 8 * max(layer.in_features, 256)
    ]

    def repeating(head: nn.Linear, hidden: Tensor) -> Tensor:
        rows, (times, rest) = head.in_features, divmod(head.out_features, head.in_features)
        bias = None if head.bias is None else head.bias[:rows]
        part = nn.functional.linear(hidden, head.weight[:rows], bias)
        return torch.cat([*[part] * times, part[..., :rest]], -1)

    def narrowed(_: str) -> AbstractContextManager[object]:
        stack = ExitStack()
        for head in heads:
            stack.enter_context(patch.object(head, "forward", partial(repeating, head)))
        return stack

    return Condition("narrow heads", narrowed, alters=True) if heads else None


EXTRA = [Condition("bfloat16 autocast", lambda device: torch.autocast(device, torch.bfloat16))]
"""Other ways that people run a torch model. Each is tried in every mode, short and long.

A model need not support them: the report says if one did not run.
"""
