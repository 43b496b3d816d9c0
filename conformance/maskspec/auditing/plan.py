"""What an audit runs: under which conditions, on which scenes, for which laws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from maskspec_spec.models import Kind, Scope

SHORT = 16
"""Up to this length, every cut that is not proved is tried in every setting."""
LONG = 100
_LARGE_MODEL = 20_000_000


@dataclass(frozen=True)
class Setting:
    """Conditions to run a model under. Each is there for leaks that the others hide."""

    training: bool = False
    gradients: bool = False
    wide: bool = False
    """Forced float64, where a leak of 1e-6 stands far above rounding."""
    jitter: int = 1
    """Zero-initialised gates hide a missing mask. 1 and -1 move them opposite ways."""
    scale: float = 1
    """Peaked attention beats a weak fill, and changes what top-k keeps."""

    @property
    def mode(self) -> str:
        return (
            f"{'train' if self.training else 'eval'} with{'out' * (not self.gradients)} gradients"
        )

    @property
    def is_native(self) -> bool:
        """Whether the model runs on the kernels and at the sizes of weight that the user has."""
        return not self.wide and self.scale == 1

    def __str__(self) -> str:
        weights = "constant weights jittered" if self.jitter else "its own weights"
        scaled = f", matrices scaled by {self.scale:g}" * (self.scale != 1)
        return f"{self.mode}, {'float64' if self.wide else 'its own dtype'}, {weights}{scaled}"


AS_GIVEN = Setting(jitter=0)
_TRAIN = Setting(training=True, gradients=True, jitter=-1)
_WIDE = Setting(wide=True, jitter=-1)
_FIRST_LENGTH, _SMALL_MODELS, _ALWAYS = range(3)

# float64 can take another code path than the user's, so each mode also runs in its own dtype.
_SETTINGS = (
    (AS_GIVEN, _FIRST_LENGTH),
    (Setting(), _ALWAYS),
    (_TRAIN, _ALWAYS),
    (Setting(gradients=True, jitter=-1), _SMALL_MODELS),
    (Setting(training=True), _SMALL_MODELS),
    (_WIDE, _ALWAYS),
    (replace(_TRAIN, wide=True, jitter=1), _ALWAYS),
    (Setting(gradients=True, wide=True), _FIRST_LENGTH),
    (Setting(training=True, wide=True, jitter=-1), _FIRST_LENGTH),
    (Setting(wide=True, scale=5), _ALWAYS),
    (Setting(wide=True, scale=12), _FIRST_LENGTH),
    (replace(_TRAIN, wide=True, scale=8), _FIRST_LENGTH),
)


class Place(NamedTuple):
    """What one trace covers."""

    length: int
    kind: Kind
    mode: str


@dataclass(frozen=True)
class Plan:
    lengths: Sequence[int]
    is_torch: bool
    has_modules: bool
    parameters: int

    @property
    def first_length(self) -> int:
        return self.lengths[0]

    @property
    def is_large(self) -> bool:
        return self.parameters > _LARGE_MODEL

    def settings(self, length: int) -> list[Setting]:
        if not self.has_modules:  # There is no mode to set, and no weight to move.
            ways = (False, True) if self.is_torch else (False,)
            return [replace(AS_GIVEN, gradients=on, wide=wide) for wide in ways for on in ways]
        least = _ALWAYS if self.is_large else _SMALL_MODELS
        chosen = [each for each, when in _SETTINGS if when >= least or length == self.first_length]
        return [each for each in chosen if each.jitter or not self.is_large]

    def trace_suffices(self, setting: Setting, length: int) -> bool:
        """Where a proof spares a large model its experiments. Plain eval always has some."""
        trains = setting.training and setting.gradients and length == self.first_length
        is_main = trains or not (setting.training or setting.gradients)
        return self.is_large and setting.is_native and not is_main

    def is_due(self, scope: Scope, setting: Setting, place: Place, proved: bool) -> bool:
        """Whether a law's experiments can show something here that nothing else does."""
        length = place.length
        if setting.training and not scope.in_training:
            return False
        if setting.scale != 1:  # A proof covers all weights.
            return bool(scope.provable) and not proved
        if scope.uncut_steps is not None:  # It also covers the small leaks that float64 is for.
            return not (proved and setting.wide and length > SHORT)
        if self.is_large and (proved or not scope.provable):
            return self._is_due_for_a_large_model(scope, setting, place)
        return length <= LONG or length == self.first_length or not (proved and setting.training)

    def _is_due_for_a_large_model(self, scope: Scope, setting: Setting, place: Place) -> bool:
        """What no proof covers, such as positions and caches, is tried in fewer places."""
        is_general = len(scope.kinds) == len(Kind)
        if is_general and place.kind != Kind.PLAIN:
            return False
        if place.length == self.first_length:
            return setting in (AS_GIVEN, Setting(), _TRAIN, _WIDE)
        return (
            place.length == self.lengths[-1] and setting in (AS_GIVEN, Setting()) and not is_general
        )
