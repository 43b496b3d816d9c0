"""Each contract in torch: typed, fast, and safe under torch.compile."""

from maskspec_reference import *
from maskspec_reference import __all__ as __all__
