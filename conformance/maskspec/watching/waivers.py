"""Waiving a law for one loss term alone, as `accept={"train.target@train.py:12": reason}`."""

from collections.abc import Mapping, Sequence

from maskspec.core.findings import Finding


def with_terms_waived(
    findings: Sequence[Finding], accept: Mapping[str, str]
) -> tuple[list[Finding], dict[str, str]]:
    """The findings and the waivers of whole laws that give the same verdict."""
    waivers = {key: reason for key, reason in accept.items() if "@" not in key}
    kept = list(findings)
    for law in dict.fromkeys(key.partition("@")[0] for key in accept if "@" in key):
        own = {
            key.partition("@")[2]: why for key, why in accept.items() if key.startswith(f"{law}@")
        }
        failed = [each for each in findings if each.law == law and each.status == "failed"]
        others = [each for each in failed if each.case["term"] not in own]
        is_unsure = any(each.law == law and each.status == "unsure" for each in findings)
        stale = [term for term in own if all(each.case["term"] != term for each in failed)]
        if others or is_unsure or stale:
            kept = [each for each in kept if each not in failed or each in others]
        else:
            waivers[law] = "; ".join(f"for {term}: {why}" for term, why in own.items())
        if stale and not (others or is_unsure):
            why = f"no term {stale[0]} breaks it, so that waiver is stale: remove it"
            kept.append(Finding(law, "failed", why))
    return kept, waivers
