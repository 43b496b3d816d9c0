"""The laws in words: for `laws`, for `explain`, and as the specification page."""

from typing import Any

from maskspec_spec.contracts import CONTRACTS
from maskspec_spec.conventions import OPTIONS
from maskspec_spec.errors import unknown
from maskspec_spec.law import Law
from maskspec_spec.laws import LAWS, laws_of


def _ordered(contract: str | None) -> list[Law[Any]]:
    subjects = [*CONTRACTS, "model", "train", "batch", "table"]
    if contract is not None and contract not in subjects:
        raise unknown("contract", contract, subjects)
    laws = {law.id: law for name in ([contract] if contract else subjects) for law in laws_of(name)}
    families = [law_id.partition(".")[0] for law_id in laws]
    return sorted(laws.values(), key=lambda law: families.index(law.id.partition(".")[0]))


def listing(contract: str | None = None) -> str:
    return "\n".join(f"{law.id:<28}{law.summary}" for law in _ordered(contract))


def _scope(law: Law[Any]) -> str:
    return ", ".join(law.contracts) + (f"; needs {law.needs}" if law.needs else "")


def explanation(law_id: str) -> str:
    if law_id not in LAWS:
        raise unknown("law", law_id, LAWS)
    return f"{law_id}\n\n{LAWS[law_id].text}\n\nApplies to: {_scope(LAWS[law_id])}"


def markdown() -> str:
    def code(names: tuple[str, ...]) -> str:
        return ", ".join(f"`{name}`" for name in names)

    lines = [
        "# Specification",
        "",
        "Generated from the code by `maskspec laws --markdown`.",
        "[Checking a function](checking.md#what-the-inputs-mean) defines the inputs.",
        "",
        "## Contracts",
        "",
        "| contract | by position | by name, if named | returns | options |",
        "|---|---|---|---|---|",
        *(
            f"| `{c.name}` | {code(c.required)} | {code(c.optional)} | {c.returns} "
            f"| {code(c.options[:-2])} |"
            for c in CONTRACTS.values()
        ),
        "",
        "## Options",
        "",
        "Every contract also takes `min_length` and `max_length`.",
        "",
        "| option | default | meaning |",
        "|---|---|---|",
        *(f"| `{o.name}` | `{o.default!r}` | {o.metadata['help']} |" for o in OPTIONS.values()),
        "",
        "## Laws",
    ]
    for law in _ordered(None):
        lines += ["", f"### {law.id}", "", f"**{law.summary}** {law.reason}", ""]
        lines.append(f"Applies to: {_scope(law)}.")
    return "\n".join(lines)
