"""One pytest item for each law, on the same engine as the verbs."""

import os
import pickle
from collections.abc import Callable
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from maskspec.auditing.audit import audit
from maskspec.checking.check import check
from maskspec.comparing.compare import compare, law_for
from maskspec.core.keywords import CheckOptions, ContractName
from maskspec.core.request import selected_laws
from maskspec.reporting.report import Report
from maskspec.reporting.text import failure_lines, printable
from maskspec.tables.frame import Frame
from maskspec.undo.notes import needs_attention
from maskspec.watching.watch import watch
from maskspec_spec.contracts import contract_named
from maskspec_spec.errors import SetupError

if TYPE_CHECKING:
    import pytest


def check_tests(
    fn: Callable[..., object], contract: ContractName, **options: Unpack[CheckOptions]
) -> Callable[..., None]:
    """A test with one item for each law: `test_mask = check_tests(make_mask, "causal_mask")`.

    The options are those of `check`. The search runs once, for all the items.
    """
    contract_named(contract)
    overridable = ("seed", "examples", "seconds", "devices")
    return _tests(
        lambda **given: check(fn, contract, **given), contract, dict(options), overridable
    )


def audit_tests(fn: Callable[..., Any], streams: Any, **options: Any) -> Callable[..., None]:
    """As `check_tests`, for `audit`: `test_model = audit_tests(model, ids(1000))`."""
    contract = "table" if isinstance(streams, Frame) else "model"
    return _tests(
        lambda **given: audit(fn, streams, **given), contract, options, ("seed", "seconds")
    )


def compare_tests(
    fn: Callable[[list[Any]], Any], examples: Any, **options: Any
) -> Callable[..., None]:
    """As `check_tests`, for `compare`: `test_padding = compare_tests(generate, prompts)`."""
    law = law_for(options.get("against"), options.get("accept"))

    def run(laws: list[str], **given: Any) -> Report:
        return compare(fn, examples, **given)

    return _tests(run, "batch", options | {"laws": [law.id]}, ("seed", "seconds"))


def watch_tests(train: Callable[[], object], **options: Any) -> Callable[..., None]:
    """As `check_tests`, for `watch`: `test_training = watch_tests(train)`."""
    return _tests(lambda **given: watch(train, **given), "train", options, ("seed", "seconds"))


def _tests(
    run: Callable[..., Report], contract: str, options: dict[str, Any], overridable: tuple[str, ...]
) -> Callable[..., None]:
    import pytest

    laws = [law.id for law in selected_laws(contract, options.get("laws"), options.get("accept"))]
    if not laws:
        raise SetupError("laws selects nothing, so there would be no test")

    @pytest.mark.maskspec
    @pytest.mark.parametrize("law", laws)
    def test(law: str, request: pytest.FixtureRequest) -> None:
        flags = {name: request.config.getoption(f"maskspec_{name}", None) for name in overridable}
        given = options | {name: value for name, value in flags.items() if value is not None}
        try:
            with pytest.MonkeyPatch.context() as patched:
                patched.setattr(os, "_exit", _failing(os._exit))
                report = _once(request, lambda: run(**given | {"raises": False}))
        except SetupError as error:
            raise pytest.fail.Exception(printable(f"SetupError: {error}"), pytrace=False) from None
        if law == laws[0]:  # These reach JUnit's file, and the plugin's summary.
            warnings = filter(needs_attention, report.notes)
            request.node.user_properties += [("maskspec", printable(note)) for note in warnings]
        _conclude(report, law, laws)

    static = staticmethod(test)  # So that it can stand in a test class too.
    vars(static).update(vars(test))  # Its marks.
    return static


def _failing(exit_at_once: Callable[[int], None]) -> Callable[[int], None]:
    """A subject's `os._exit(0)` would end pytest, and turn the gate green."""
    import pytest

    own_process = os.getpid()

    def exit_or_fail(code: int) -> None:
        if os.getpid() == own_process:
            pytest.fail(f"the subject called os._exit({code})")
        exit_at_once(code)

    return exit_or_fail


def _once(request: "pytest.FixtureRequest", run: Callable[[], Report]) -> Report:
    """Share one run among a test's items, through a file, which pytest-xdist's workers all see."""
    from filelock import FileLock

    folder = request.getfixturevalue("tmp_path_factory").getbasetemp()
    folder = folder.parent if hasattr(request.config, "workerinput") else folder
    # A remote worker's folder outlives the run, so the run's id is part of the name.
    run_id = getattr(request.config, "workerinput", {}).get("testrunuid", "")
    name = f"{run_id} {request.node.parent.nodeid} {request.node.originalname}"
    parameters = {k: v for k, v in request.node.callspec.indices.items() if k != "law"}
    path = folder / f"maskspec-{sha256(f'{name} {parameters}'.encode()).hexdigest()[:24]}"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            path.write_bytes(pickle.dumps(run()))
        report: Report = pickle.loads(path.read_bytes())
    return report


def _conclude(report: Report, law: str, items: list[str]) -> None:
    import pytest

    # A crash fails every item, unless it has an item of its own.
    unlisted = [failure for failure in report.failures if failure.law not in items]
    result = unlisted[0] if unlisted else report.results[law]
    if result.status == "failed":
        pytest.fail("\n".join(map(printable, failure_lines(report, result))), pytrace=False)
    if result.status == "accepted":
        pytest.xfail(printable(result.reason))
    # Skips alone would make a gate green without evidence.
    unexplained = all(other.status != "inconclusive" for other in report.results.values())
    if result.status == "inconclusive" or (report.status == "inconclusive" and unexplained):
        pytest.fail(printable(f"INCONCLUSIVE  {law}: {result.reason}"), pytrace=False)
    if result.status == "not_run":
        pytest.skip(printable(result.reason))
