"""Cases: how each is built from a few named choices, which Hypothesis makes and shrinks."""

from maskspec_strategies import attention_cases, kernel_cases, loss_cases, mask_cases, shift_cases  # noqa: F401
