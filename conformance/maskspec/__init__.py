"""The executable specification of causal masks, padding masks and input/target shifts.

It has four verbs:

    maskspec.check(make_mask, "causal_mask")     # a function, against a contract
    maskspec.audit(model, maskspec.ids(50257))   # a whole model, for leaks
    maskspec.watch(trainer.train)                # a training step, on its own batches
    maskspec.compare(generate, prompts)          # any function of a batch, alone and padded
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from maskspec.auditing.audit import audit
from maskspec.checking.check import check
from maskspec.cli.pytest_gate import audit_tests, check_tests, compare_tests, watch_tests
from maskspec.comparing.compare import compare
from maskspec.hugging_face.wiring import causal_lm, encoder, seq2seq_lm
from maskspec.leakage.examples import like
from maskspec.reporting.report import ConformanceError, LawResult, Report
from maskspec.tables.frame import frame
from maskspec.watching.watch import watch
from maskspec_spec.errors import SetupError
from maskspec_spec.streams import ids, reals, times

__all__ = [
    "ConformanceError",
    "LawResult",
    "Report",
    "SetupError",
    "audit",
    "audit_tests",
    "causal_lm",
    "check",
    "check_tests",
    "compare",
    "compare_tests",
    "encoder",
    "frame",
    "ids",
    "like",
    "reals",
    "seq2seq_lm",
    "times",
    "watch",
    "watch_tests",
]


if TYPE_CHECKING:
    from maskspec import oracle as oracle
    from maskspec import reference as reference
    from maskspec import strategies as strategies
else:

    def __getattr__(name: str) -> ModuleType:
        """Import on first use, since torch and Hypothesis are slow to load."""
        if name in ("oracle", "reference", "strategies"):
            return import_module(f"maskspec.{name}")
        raise AttributeError(f"module 'maskspec' has no attribute {name!r}")
