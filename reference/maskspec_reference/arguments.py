"""What kind of tensors a call was given, and whether anything is recording it."""

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from maskspec_spec.errors import SetupError


def check_tensors(**required: object) -> None:
    for name, value in required.items():
        if not isinstance(value, Tensor):
            raise SetupError(f"{name} must be a torch tensor, not {type(value).__name__}")


def check_optional_tensors(**optional: object) -> None:
    for name, value in optional.items():
        if value is not None:
            check_tensors(**{name: value})


def check_device(device: object) -> None:
    if isinstance(device, str):
        try:
            torch.device(device)
        except RuntimeError:
            raise SetupError(
                f'device must be one such as "cpu" or "cuda", not {device!r}'
            ) from None


def is_traced() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_eager(like: Tensor) -> bool:
    """Whether values may be read in Python: no compiler, tracer or transform would miss that."""
    return not (
        torch.compiler.is_compiling()
        or type(like) is not Tensor
        or is_traced()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._is_torch_function_mode_enabled() and not _only_sets_a_device())
        or like.is_meta
    )


def _only_sets_a_device() -> bool:
    """`torch.set_default_device` is a function mode too, but records nothing."""
    return all(
        isinstance(mode, DeviceContext)
        for mode in torch.overrides._get_current_function_mode_stack()
    )
