"""Further ways that people run a torch model. An audit tries each, and more can be added."""

import torch

from maskspec.runtime.variants import Condition

__all__ = ["EXTRA", "Condition"]

EXTRA = [Condition("bfloat16 autocast", lambda device: torch.autocast(device, torch.bfloat16))]
"""A model need not support them: the report says if one did not run."""
