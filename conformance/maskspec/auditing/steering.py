"""Rewriting a model's torch calls: float64 throughout, and no dropout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maskspec.auditing.plan import Setting

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS = ("float", "half", "bfloat16")
_KEEP_THEIR_TENSOR = ("__get__", "__set__", "__getitem__", "__setitem__", "view", "size", "dim")
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
_DROPOUTS = {torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout} | {
    getattr(torch.nn.functional, name) for name in dir(torch.nn.functional) if "dropout" in name
}
_DROPOUT_PLACES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}


class Steering(TorchFunctionMode):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting = setting
        self.peak = 0.0
        """With scaled weights, about the largest attention score."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # Reseeding is not enough: routed experts and other shapes draw other dropout masks.
        if "dropout" in name and func in _DROPOUTS and args:
            return args[0]
        if place := _DROPOUT_PLACES.get(name):
            args = (*args[:place], 0.0, *args[place + 1 :]) if len(args) > place else args
            kwargs = {**kwargs, "dropout_p": 0.0} if "dropout_p" in kwargs else kwargs
        if self.setting.wide:
            if name in _CASTS:
                return args[0].double()
            in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and name[-2:] != "__")
            kept = 1 if in_place or name in _KEEP_THEIR_TENSOR else 0
            args = (*args[:kept], *map(_widened, args[kept:]))
            kwargs = {key: v if key == "out" else _widened(v) for key, v in kwargs.items()}
            if name.endswith("grouped_mm") and (args[0].ndim, args[1].ndim) == (2, 3):
                func = _grouped_product
        result = func(*args, **kwargs)
        if self.setting.scale != 1:
            self.peak = max(self.peak, _largest_score(name, [*args, *kwargs.values()], result))
        return result


def _grouped_product(
    rows: Tensor, experts: Tensor, offs: Tensor, bias: None = None, out_dtype: object = None
) -> Tensor:
    """torch's kernel for experts has no float64. `offs` is where each expert's rows end."""
    assert bias is None
    *groups, unused = rows.tensor_split(offs.tolist())
    products = [group @ weight for group, weight in zip(groups, experts, strict=True)]
    return torch.cat([*products, rows.new_zeros(len(unused), experts.shape[-1])])


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return torch.DoubleTensor if value is torch.FloatTensor else value


def _largest_score(name: str, args: list[Any], result: Any) -> float:
    def size(tensor: Tensor) -> float:
        return float(tensor.detach().abs().max()) if tensor.numel() else 0.0

    if name == "scaled_dot_product_attention":
        return size(args[0]) * size(args[1])
    if name == "multi_head_attention_forward" and args[5] is not None:
        return float(size(args[0]) * size(args[1]) * size(args[5]) ** 2 * args[3])
    is_product = name in _PRODUCTS and result.is_floating_point()
    return size(result.clamp(min=0)) if is_product else 0.0


@contextmanager
def steered(setting: Setting, always: bool) -> Iterator[Steering]:
    steering = Steering(setting)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(setting.gradients))
        if setting.wide:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        # Any function mode turns off torch's fused inference path, which must be audited too.
        if always or setting.training or not setting.is_native:
            stack.enter_context(steering)
        yield steering


class EmbeddingGuard(TorchFunctionMode):
    """Refuses an index past an embedding, before a CUDA assertion can spoil the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding and args[0].numel():
            low, high = (int(end) for end in args[0].aminmax())
            if low < 0 or high >= len(args[1]):
                raise IndexError(
                    f"id {low if low < 0 else high} is past an embedding of {len(args[1])} rows"
                )
        return func(*args, **(kwargs or {}))
