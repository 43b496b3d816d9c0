"""From the words of `maskspec audit` to the arguments of `audit`."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maskspec.core import targets
from maskspec.hugging_face.loading import load
from maskspec.leakage.examples import like
from maskspec_spec.errors import SetupError
from maskspec_spec.streams import Stream, ids, reals, times


def audit_arguments(
    target: str, streams: Sequence[str], trust_remote_code: bool, tiny: bool
) -> dict[str, Any]:
    given = {"streams": _parsed(streams)} if streams else {}
    if target.startswith("hf:"):
        return load(target.removeprefix("hf:"), trust_remote_code, tiny) | given
    if tiny:
        raise SetupError("--tiny needs an hf: target")
    found = targets.load(target)
    if _is_factory(found):
        try:
            found = found()
        except Exception as error:
            raise SetupError(f"calling {target} {targets.describe_error(error)}") from error
    if isinstance(found, tuple) and len(found) == 2:
        found = dict(zip(("fn", "streams"), found, strict=True))
    arguments = {**(found if isinstance(found, Mapping) else {"fn": found}), **given}
    if not arguments.keys() >= {"fn", "streams"}:
        raise SetupError(
            f"{target} does not say what its inputs are: add --stream 'ids(N)', or make it a pair "
            "(model, streams) or a dict of audit's arguments"
        )
    return arguments


def _is_factory(found: Any) -> bool:
    """A class or function that needs no argument. A module is never one."""
    if not callable(found) or (hasattr(found, "forward") and not isinstance(found, type)):
        return False
    signature = targets.signature_of(found)
    formals = signature.parameters.values() if signature else ()
    variadic = any(formal.kind == formal.VAR_POSITIONAL for formal in formals)
    return isinstance(found, type) or not (variadic or any(f.default is f.empty for f in formals))


def _parsed(texts: Sequence[str]) -> Stream | dict[str, Stream]:
    named = dict(map(_stream, texts))
    if len(named) < len(texts) or ("" in named and len(named) > 1):
        raise SetupError("give each of several streams its own name: --stream 'q=ids(100)'")
    return named.get("", named)


def _stream(text: str) -> tuple[str, Stream]:
    try:
        statement: Any = ast.parse(text.strip()).body[0]
        name = statement.targets[0].id if hasattr(statement, "targets") else ""
        call = statement.value
        makers: Any = {"ids": ids, "reals": reals, "times": times, "like": _like_file}
        keywords = {str(keyword.arg): _value(keyword.value) for keyword in call.keywords}
        return name, makers[call.func.id](*map(_value, call.args), **keywords)
    except SetupError:
        raise
    except (SyntaxError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise SetupError(
            f"""cannot read the stream {text!r}: write 'ids(9)' or 'r=ids(2, see="before")'"""
        ) from error


def _value(node: ast.expr) -> Any:
    """A literal, or a rule written as a lambda."""
    if isinstance(node, ast.Lambda):
        return eval(compile(ast.Expression(node), "--stream", "eval"), {"np": np})
    return ast.literal_eval(node)


def _like_file(path: str, **options: Any) -> Stream:
    try:
        return like(np.load(path), **options)
    except (OSError, ValueError, EOFError) as error:
        raise SetupError(
            f"cannot use {path} as an example, saved by numpy.save: {error}"
        ) from error
