"""Python runs this as it starts, in each process that a watched script starts.

The watch puts this folder on PYTHONPATH. Nothing else may be in it.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module

_this = sys.modules.pop(__name__)
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
try:
    import_module(__name__)  # The environment's own, which this one hides.
except ImportError:
    sys.modules[__name__] = _this

with suppress(ImportError):  # Another environment, without maskspec, is an outside program.
    from maskspec.watching.joining import join_the_watch

    join_the_watch()
