"""Audit `model.future` on a tiny random version of each causal-LM type of transformers.

python benchmarks/causal_lms.py [--gathered-experts] [TYPE ...]
"""

import sys
import warnings
from collections import Counter

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import maskspec
from tiny_causal_lms import tiny


def outcome(model_type, **options):
    try:
        model = tiny(model_type, **options)
    except Exception as error:
        return "not built", type(error).__name__
    vocabulary = model.get_input_embeddings().weight.shape[0]
    try:
        report = maskspec.audit(
            lambda x: model(x, use_cache=False),
            maskspec.ids(vocabulary),
            laws=["model.future"],
            seconds=2,
            raises=False,
        )
    except maskspec.SetupError as error:
        return "not built", str(error)[:120]
    result = report.results["model.future"]
    if result.counterexample:
        return result.status, f"{result.reason}; {result.counterexample.details}"
    why = [note for note in report.notes if note.startswith("no proof")]
    return result.status, result.reason if result.status == "inconclusive" else "".join(why)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    types = [word for word in sys.argv[1:] if not word.startswith("--")]
    options = {"experts_implementation": "batched_mm"} if "--gathered-experts" in sys.argv else {}
    counts = Counter()
    for model_type in types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        status, detail = outcome(model_type, **options)
        counts[status] += 1
        print(f"{model_type:28} {status:12} {detail}", flush=True)
    print(dict(counts))
