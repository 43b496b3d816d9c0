"""Finding the scale of weights at which attention scores grow as large as training makes them."""

from dataclasses import replace
from math import inf, log

from maskspec.auditing.model import Model, Refusal
from maskspec.auditing.plan import Setting
from maskspec_spec.models import Batch

_AIM = 6e5  # Far past a fill of -1e4, and far short of one of -1e9.


def peaked(model: Model, batch: Batch, setting: Setting) -> Setting | None:
    """Scores grow as some power of the scale, which norms lower. None if there are no scores."""
    power, previous = 4.0, None
    for _ in range(5):
        try:
            model.sandbox.enter(setting)
            peak = model.run(batch).peak
        except (Refusal, MemoryError):
            return None
        if not 0 < peak < inf:
            return None
        if _AIM / 3 < peak < _AIM * 3:
            return setting
        if previous:
            power = max(log(peak / previous[1]) / log(setting.scale / previous[0]), 1)
        previous = setting.scale, peak
        scale = float(f"{setting.scale * (_AIM / peak) ** (1 / power):.2g}")
        if scale == setting.scale or not 1 < scale < 1e5:
            return None
        setting = replace(setting, scale=scale)
    return None
