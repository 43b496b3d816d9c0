"""Rewriting a model's torch calls: in float64, without dropout, or with steady draws."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_FACTORIES = ("arange", "linspace", "logspace", "tensor", "as_tensor", "full")
_CASTS = ("float", "half", "bfloat16")
_KEEP_THEIR_TENSOR = ("__get__", "__set__", "__getitem__", "__setitem__", "view", "size", "dim")
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
_DROPOUTS = {torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout} | {
    getattr(torch.nn.functional, name) for name in dir(torch.nn.functional) if "dropout" in name
}
_DROPOUT_PLACES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default}
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
MEANS: dict[str, Any] = {
    "poisson": lambda rate, *_, **__: rate,
    "_standard_gamma": lambda concentration, *_, **__: concentration,
    "_sample_dirichlet": lambda weights, *_, **__: weights / weights.sum(-1, keepdim=True),
    "binomial": lambda count, prob, *_, **__: count * prob,
    "rrelu": lambda values, *_, **__: torch.rrelu(values, training=False),
}
"""The samplers that use more or fewer random numbers for other inputs, and what they average."""


def in_float64(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name in _CASTS:
        return args[0].double()
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and name[-2:] != "__")
    kept = 1 if in_place or name in _KEEP_THEIR_TENSOR else 0
    args = (*args[:kept], *map(_widened, args[kept:]))
    kwargs = {key: value if key == "out" else _widened(value) for key, value in kwargs.items()}
    if name.endswith("grouped_mm") and (args[0].ndim, args[1].ndim) == (2, 3):
        func = _grouped_product
    result = func(*args, **kwargs)
    # torch's default dtype is shared by all threads, so it stays, and its results are widened.
    if kept or "out" in kwargs or not isinstance(result, Tensor) or result.dtype not in _WIDER:
        return result
    if name in _FACTORIES:
        return func(*args, **{**kwargs, "dtype": _WIDER[result.dtype]})
    if any(isinstance(value, Tensor) for value in args):  # As when whole numbers are divided.
        with suppress(RuntimeError, TypeError):
            result = func(*(x.double() if isinstance(x, Tensor) else x for x in args), **kwargs)
    return _widened(result)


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


def without_dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if "dropout" in name and func in _DROPOUTS and args:
        return args[0]
    if name in RECURRENT:  # Their one float argument is the rate between layers.
        args = tuple(0.0 if type(value) is float else value for value in args)
    if place := _DROPOUT_PLACES.get(name):
        args = (*args[:place], 0.0, *args[place + 1 :]) if len(args) > place else args
        kwargs = {**kwargs, "dropout_p": 0.0} if "dropout_p" in kwargs else kwargs
    return MEANS.get(name.removesuffix("_"), func)(*args, **kwargs)


def steadily(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dropout drops the same features of every step, so it still shows if it drops a mask."""
    is_dropout = "dropout" in getattr(func, "__name__", "") and func in _DROPOUTS
    rate, training = [*args[1:], *kwargs.values()][:2] if is_dropout else (0, False)
    if rate and training and args[0].ndim:
        size = args[0].shape[-1]
        return args[0] * (torch.arange(size, device=args[0].device) % 3 != min(1, size - 1))
    return without_dropout(func, args, kwargs)


def products_in_float32(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same sums as in bfloat16, which most CPUs take many times longer over."""
    if func not in _PRODUCTS or any(
        each.dtype != torch.bfloat16 or not each.is_cpu for each in args
    ):
        return func(*args, **kwargs)
    return func(*(each.float() for each in args), **kwargs).to(torch.bfloat16)
