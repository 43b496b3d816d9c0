"""Naming a subject: from a TARGET to a function, and from a function back to its name."""

import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Collection
from functools import partial, reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import numpy as np

from maskspec_spec.errors import SetupError

_PYTHON = os.path.dirname(inspect.__file__)
_OURS = (str(Path(__file__).parents[1]) + os.sep, os.path.join(_PYTHON, "importlib"), "<frozen")


def load(target: str) -> Any:
    """The object that `package.module:attr.attr` or `path/file.py:name` names."""
    source, colon, attributes = target.rpartition(":")
    if not (source and colon and attributes):
        raise SetupError(f"write the target {target!r} as package.module:name or file.py:name")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise SetupError(f"there is no file {source}: give its path from {Path.cwd()}")
    # As `python file.py` and `python -m` do, so that a subject finds its neighbours.
    sys.path[:0] = [
        str(Path(source).resolve().parent) if is_file else str(Path.cwd()),
        str(Path.cwd()),
    ]
    try:
        module = _run_file(Path(source)) if is_file else pkgutil.resolve_name(f"{source}:")
    except (Exception, SystemExit) as error:
        raise SetupError(
            f"importing {source} {describe_error(error)}: mend that, or check the target"
        ) from error
    try:
        return reduce(getattr, attributes.split("."), module)
    except AttributeError as error:
        raise SetupError(f"{source} has no {attributes!r}: check the name after ':'") from error


class WrittenRule:
    """A rule from the command line, which keeps its text for the replay line."""

    def __init__(self, text: str) -> None:
        self.text = text
        if not text.lstrip().startswith("lambda"):
            self.rule = load(text)
            return
        try:
            self.rule = eval(text, {"np": np})
        except SyntaxError as error:
            raise SetupError(f"cannot read the rule {text!r}: {error.msg}") from error

    def __call__(self, query: Any, key: Any) -> Any:
        return self.rule(query, key)

    def __repr__(self) -> str:
        return self.text


def _run_file(path: Path) -> Any:
    name = path.stem if path.stem not in sys.modules else f"_maskspec_target_{path.stem}"
    spec = spec_from_file_location(name, path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def short_path(path: str) -> str:
    resolved = Path(path).resolve()
    if "site-packages" in resolved.parts:
        return Path(*resolved.parts[resolved.parts.index("site-packages") + 1 :]).as_posix()
    return str(resolved.relative_to(Path.cwd()) if resolved.is_relative_to(Path.cwd()) else path)


def describe_error(error: BaseException) -> str:
    """One line: what was raised, and where."""
    text = " ".join(str(error).split())
    text = f"{text[:300]}..." if len(text) > 300 else text
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_ours(f.filename)]
    users = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    where = f" ({short_path(users[-1].filename)}:{users[-1].lineno})" if users else ""
    return f"raised {type(error).__name__}: {text}{where}"


def calling_line() -> str:
    """The innermost running line that is neither torch's, Python's nor ours."""
    torch_folder = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    for frame, line in traceback.walk_stack(None):
        name = frame.f_code.co_filename
        in_python = name.startswith(_PYTHON) and "site-packages" not in name
        in_reference = frame.f_globals.get("__package__") == "maskspec_reference"
        if not (name.startswith(torch_folder) or in_python or in_reference or is_ours(name)):
            return f"{short_path(name)}:{line}"
    return "an unknown line"


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def name_of(fn: object) -> str:
    inner = fn.func if isinstance(fn, partial) else fn
    return str(getattr(inner, "__name__", type(inner).__name__))


def location_of(fn: object) -> str:
    """The file and line of a subject's definition, or nothing."""
    inner: Any = fn.func if isinstance(fn, partial) else fn
    code = getattr(inspect.unwrap(getattr(inner, "forward", inner)), "__code__", None)
    return f"{short_path(code.co_filename)}:{code.co_firstlineno}" if code else ""


def target_of(fn: object) -> str | None:
    """A TARGET that loads `fn` again, if it has one."""
    module, name = inspect.getmodule(fn), getattr(fn, "__qualname__", "")
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    if module is None or found is not fn or not (file := getattr(module, "__file__", None)):
        return None
    installed = "site-packages" in file or module.__package__
    return f"{module.__name__ if installed else short_path(file)}:{name}"


def read_signature(fn: Callable[..., object]) -> inspect.Signature:
    """Since Python 3.14, annotations are evaluated here, and may name what was never imported."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(fn, annotation_format=Format.STRING)
    return inspect.signature(fn)


def signature_of(fn: Callable[..., object]) -> inspect.Signature | None:
    """None for a builtin that does not tell. Keywords that a partial has bound are left out."""
    if not callable(fn):
        raise SetupError(f"the subject is a {type(fn).__name__}: pass a function or a module")
    torch = sys.modules.get("torch")
    try:
        is_module = torch is not None and isinstance(fn, torch.nn.Module)
        signature = read_signature(getattr(fn, "forward") if is_module else fn)  # noqa: B009
    except ValueError:
        return None
    bound = fn.keywords if isinstance(fn, partial) else {}
    return signature.replace(
        parameters=[p for n, p in signature.parameters.items() if n not in bound]
    )


def optional_inputs(
    fn: Callable[..., object],
    positional: tuple[str, ...],
    offered: tuple[str, ...],
    named: tuple[str, ...] = (),
) -> dict[str, object]:
    """Which `offered` inputs `fn` names, with their defaults. Every other parameter needs one."""
    if (signature := signature_of(fn)) is None:
        return {}
    given = ", ".join((*positional, *named))
    try:
        filled = signature.bind_partial(*positional, **dict.fromkeys(named)).arguments
    except TypeError as error:
        raise SetupError(
            f"{name_of(fn)}{signature} cannot be called with ({given}): wrap it in a lambda"
        ) from error
    takes = {}
    for name, parameter in signature.parameters.items():
        if name in filled or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in offered and parameter.kind != parameter.POSITIONAL_ONLY:
            takes[name] = parameter.default
        elif parameter.default is parameter.empty:
            by_name = f", and by name {', '.join(offered)}" if offered else ""
            raise SetupError(
                f"cannot fill the parameter {name!r} of {name_of(fn)}, which is given ({given})"
                f"{by_name}: give it a default, or wrap the subject in a lambda"
            )
    return takes


def unused_parameters(
    fn: Callable[..., object], positional: int, named: Collection[str]
) -> list[str]:
    """The parameters that a subject is never given, so that a report can say so."""
    signature = signature_of(fn)
    formals = list(signature.parameters.values())[positional:] if signature else []
    return [f.name for f in formals if f.default is not f.empty and f.name not in named]
