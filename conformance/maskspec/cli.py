"""The command line. Exit codes: 0 pass, 1 fail, 2 setup error, 3 inconclusive."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import click

import maskspec
from maskspec import targets
from maskspec.arrays import ARRAYS
from maskspec.auditing import cli_target
from maskspec.foreign import child
from maskspec.foreign.vectors import vectors as all_vectors
from maskspec.reporting import specification
from maskspec.reporting.files import check_writable, write_whole
from maskspec.reporting.report import Report
from maskspec.reporting.text import printable
from maskspec.watching.script import as_function
from maskspec_spec.contracts import CONTRACTS, contract_named
from maskspec_spec.conventions import OPTIONS, PAD_SIDES, declared
from maskspec_spec.errors import SetupError

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}
_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _waivers(_: object, __: object, pairs: Sequence[str]) -> dict[str, str]:
    return {law: reason for law, _, reason in (pair.partition("=") for pair in pairs)}


def _fill(text: str) -> float | str:
    return text if text == "min" else float(text)


def _declaration(name: str) -> Decorator:
    kind, details = str(OPTIONS[name].type), dict[str, Any]()
    if name == "fill":
        details = {"type": _fill, "metavar": "FILL"}
    elif name == "see":
        details = {"type": targets.WrittenRule, "metavar": "RULE"}
    elif name == "pad_value":
        details = {
            "type": lambda text: float(text) if text == "nan" else int(text),
            "metavar": "ID",
        }
    elif "bool" in kind:  # `--shifted` alone means `--shifted true`.
        details = {"type": bool, "is_flag": False, "flag_value": True}
    elif "int" in kind:
        details = {"type": int}
    flag = "--" + name.replace("_", "-")
    return click.option(flag, default=None, help=OPTIONS[name].metadata["help"], **details)


_file_options = _together(
    click.option("--json", "json_path", type=Path, help="also write the report as JSON"),
    click.option("--html", "html_path", type=Path, help="also write it as one HTML page"),
)
_run_options = _together(
    click.option("--seed", type=int, default=0),
    click.option("--seconds", type=float, help="a limit on the run; reaching it is inconclusive"),
    click.option("--law", "laws", multiple=True, metavar="LAW", help="judge only this; repeatable"),
    click.option(
        "--accept", multiple=True, metavar="LAW=REASON", callback=_waivers, help="waive a law"
    ),
    _file_options,
)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, (), {})}


def _publish(run: Callable[[], Report], json_path: Path | None, html_path: Path | None) -> int:
    for path in (json_path, html_path):
        check_writable(path)
    json_path, html_path = (
        path and path.absolute() for path in (json_path, html_path)
    )  # It may chdir.
    with redirect_stdout(sys.stderr):  # What a subject prints is not part of the report.
        report = run()
    first, _, rest = str(report).partition("\n")
    click.echo(click.style(first, fg=_COLOURS[report.status], bold=True) + "\n" + rest)
    if json_path:
        write_whole(json_path, report.to_json())
    if html_path:
        write_whole(html_path, report.to_html())
    return EXIT_CODES[report.status]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="maskspec")
def commands() -> None:
    """Find the smallest input on which a mask, a model or a training step breaks a law.

    Exit codes: 0 pass, 1 fail, 2 setup error, 3 inconclusive.
    """


@commands.command(epilog=f"Contracts: {', '.join(CONTRACTS)}.")
@click.argument("target", required=False)
@click.option("--as", "contract", required=True, metavar="CONTRACT")
@_run_options
@click.option("--examples", type=int, help="random cases after the fixed edges")
@click.option("--arrays", type=click.Choice(ARRAYS), help="what the subject is given")
@click.option("--dtype", "dtypes", multiple=True, help="try only this dtype; repeatable")
@click.option("--device", "devices", multiple=True, help="try only this device; repeatable")
@click.option("--layout", "layouts", multiple=True, help="try only this layout; repeatable")
@click.option("--mode", "modes", multiple=True, help="eval, train or as_found; repeatable")
@click.option("--command", help="check a child process in place of TARGET")
@click.option("--takes", multiple=True, metavar="INPUT", help="an optional input the child takes")
@click.option("--timeout", type=click.FloatRange(0, 3600, min_open=True), help="for each answer")
@_together(*map(_declaration, OPTIONS))
def check(
    target: str | None,
    contract: str,
    command: str | None,
    takes: tuple[str, ...],
    timeout: float | None,
    json_path: Path | None,
    html_path: Path | None,
    **options: Any,
) -> int:
    """Check a function. TARGET is package.module:name or path/file.py:name."""
    found, given = contract_named(contract), _given(options)
    convention = {name: value for name, value in given.items() if name in OPTIONS}
    stated = declared(found.options, convention)
    if (target is None) == (command is None) or (target and (takes or timeout)):
        raise SetupError("give either TARGET, or --command with its --takes and --timeout")

    def run() -> Report:
        if target is not None:
            fn = targets.load(target)
            return maskspec.check(fn, contract, raises=False, target=[target], **given)
        words = [f"--command={command}", *(f"--takes={name}" for name in takes)]
        words += [f"--timeout={timeout}"] if timeout else []
        limits: dict[str, Any] = {"max_length": max(child.LONGEST, stated.min_length or 0)}
        with closing(
            child.Child(str(command), found, stated, takes, timeout or child.TIMEOUT)
        ) as fn:
            settings: dict[str, Any] = limits | given | {"arrays": "list"}
            return maskspec.check(fn, contract, raises=False, target=words, **settings)

    return _publish(run, json_path, html_path)


@commands.command()
@click.argument("target")
@click.option(
    "--stream",
    "streams",
    multiple=True,
    metavar="[NAME=]STREAM",
    help="""an input, as 'ids(1000)' or 'r=ids(2, see="before")'; repeatable""",
)
@_run_options
@click.option("--length", type=int, multiple=True, help="run only this length; repeatable")
@click.option("--pad-side", type=click.Choice(PAD_SIDES))
@click.option("--mode", "modes", multiple=True, help="eval, train or as_found; repeatable")
@click.option("--align", help="start or end: where an output shorter than the input lines up")
@click.option("--clock", metavar="NAME", help="the stream whose equal values are one event")
@click.option("--tiny", is_flag=True, help="audit an hf: config with narrow random weights")
@click.option("--trust-remote-code", is_flag=True, help="let an hf: repository run its own code")
def audit(
    target: str,
    streams: tuple[str, ...],
    trust_remote_code: bool,
    tiny: bool,
    json_path: Path | None,
    html_path: Path | None,
    **options: Any,
) -> int:
    """Audit a whole model for leaks.

    TARGET is hf:NAME_OR_FOLDER, or file.py:name. The name is a model (give --stream), a pair
    (model, streams), a dict of audit's arguments, or a function of nothing that returns one.
    """
    words = [target, *(f"--stream={text}" for text in streams)]
    words += ["--trust-remote-code"] if trust_remote_code else []
    words += ["--tiny"] if tiny else []

    def run() -> Report:
        arguments = cli_target.audit_arguments(target, streams, trust_remote_code, tiny)
        arguments |= {**_given(options), "raises": False, "target": words}
        return maskspec.audit(**arguments)

    return _publish(run, json_path, html_path)


@commands.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in python -m")
@_run_options
@click.option("--steps", type=int, help="optimizer steps to watch: 2 by default")
@click.option("--pad-value", type=int, metavar="ID", help="the pad id, if the call has no mask")
@click.option("--ahead", type=int, help="2 if each prediction skips a token")
def watch(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    json_path: Path | None,
    html_path: Path | None,
    **options: Any,
) -> int:
    """Watch the first steps of a training script, which gets ARGUMENTS. No update is applied.

    Options come before SCRIPT. On several ranks: torchrun ... -m maskspec watch SCRIPT
    """
    words = [*(["-m"] if is_module else []), script, *arguments]

    def run() -> Report:
        train = as_function(script, arguments, is_module)
        return maskspec.watch(train, raises=False, target=words, **_given(options))

    if os.environ.get("RANK", "0") != "0":  # torchrun would end rank 0 if another failed first.
        with redirect_stdout(sys.stderr):
            run()
        return 0
    return _publish(run, json_path, html_path)


@commands.command()
@click.argument("contract", required=False)
@click.option("--markdown", is_flag=True, help="print the specification page")
def laws(contract: str | None, markdown: bool) -> None:
    """List the laws: all, or those of one CONTRACT, of "model" or of "train"."""
    click.echo(specification.markdown() if markdown else specification.listing(contract))


@commands.command()
@click.argument("law")
def explain(law: str) -> None:
    """Say what a law demands, and why."""
    click.echo(specification.explanation(law))


@commands.command()
@click.argument("contract", required=False)
def vectors(contract: str | None) -> None:
    """Print cases with their expected results, as JSON Lines."""
    for line in all_vectors(contract_named(contract) if contract else None):
        click.echo(line)


@commands.command()
@click.argument("libraries", nargs=-1)
@click.option("--markdown", is_flag=True, help="print the table as Markdown")
@_file_options
def peers(
    libraries: tuple[str, ...], markdown: bool, json_path: Path | None, html_path: Path | None
) -> None:
    """Check the libraries that are installed. Their deviations do not change the exit code."""
    from maskspec.peers import survey

    for path in (json_path, html_path):
        check_writable(path)
    found = survey.survey(libraries)
    click.echo(survey.as_table(found, markdown))
    if json_path:
        write_whole(json_path, survey.as_json(found))
    if html_path:
        write_whole(html_path, survey.as_page(found))


def main() -> None:
    sys.dont_write_bytecode = True  # Importing a target must leave nothing in the user's folder.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a child is ended too.
    try:
        sys.exit(commands.main(prog_name="maskspec", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        _complain(f"{error.format_message()} See --help.")
    except SetupError as error:
        _complain(str(error))
    except Exception:  # Exit code 1 would blame the subject.
        traceback.print_exc()
        _complain("maskspec itself crashed, so there is no verdict")
    sys.exit(2)


def _complain(text: str) -> None:
    click.echo(f"error: {printable(' '.join(text.split()))}", err=True)
