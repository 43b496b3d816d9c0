"""The conditions under which a model is run. Each is there for leaks that the others hide."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    training: bool = False
    gradients: bool = False
    wide: bool = False
    """Forced float64, where a leak of 1e-6 stands far above rounding."""
    jittered: bool = True
    """Zero-initialised gates hide a missing mask until training opens them."""
    scale: float = 1
    """Peaked attention beats a weak fill, and changes what top-k keeps."""

    @property
    def mode(self) -> str:
        return (
            f"{'train' if self.training else 'eval'} with{'out' * (not self.gradients)} gradients"
        )

    def __str__(self) -> str:
        weights = "constant weights jittered" if self.jittered else "its own weights"
        scaled = f", matrices scaled by {self.scale:g}" * (self.scale != 1)
        return f"{self.mode}, {'float64' if self.wide else 'its own dtype'}, {weights}{scaled}"


AS_GIVEN = Setting(jittered=False)

# float64 can take another code path than the user's, so each mode also runs in its own dtype.
AT_EVERY_LENGTH = (
    Setting(),
    Setting(training=True, gradients=True),
    Setting(wide=True),
    Setting(training=True, gradients=True, wide=True),
    Setting(wide=True, scale=5),
)
SETTINGS = (
    AS_GIVEN,
    *AT_EVERY_LENGTH[:2],
    Setting(gradients=True),
    Setting(training=True),
    *AT_EVERY_LENGTH[2:4],
    Setting(gradients=True, wide=True),
    Setting(training=True, wide=True),
    AT_EVERY_LENGTH[4],
    Setting(wide=True, scale=12),
    Setting(training=True, gradients=True, wide=True, scale=8),
)
