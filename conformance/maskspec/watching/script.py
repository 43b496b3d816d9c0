"""A script or a module as a function of nothing, run as `python` would run it."""

import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from maskspec_spec.errors import SetupError


def as_function(name: str, arguments: Sequence[str], is_module: bool) -> Callable[[], None]:
    sys.path.insert(0, str(Path.cwd() if is_module else Path(name).resolve().parent))
    if not is_module and not Path(name).is_file():
        raise SetupError(f"there is no file {name}: give its path from {Path.cwd()}")
    package = name.partition(".")[0]
    if is_module and not (package.isidentifier() and find_spec(package)):
        raise SetupError(f"there is no module {name}: check the name after -m")

    def run() -> None:
        sys.argv = [name, *arguments]
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")

    run.__name__ = name
    run.__code__ = run.__code__.replace(co_filename=name, co_firstlineno=1)  # For the report.
    return run
