"""The audit itself: every law, on every scene, in every setting."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic

import numpy as np

from maskspec.auditing.judging import Doubt, Finding, Judge, gap_between, rounding_floor
from maskspec.auditing.model import Model, Refusal
from maskspec.auditing.probing import Shape, rows_at
from maskspec.auditing.proof import PROVABLE, Proof, attempt_proof
from maskspec.auditing.settings import AS_GIVEN, AT_EVERY_LENGTH, SETTINGS, Setting
from maskspec.reporting.verdict import Tally
from maskspec_spec.law import Law, NoEvidence
from maskspec_spec.models import Experiment, Scene
from maskspec_strategies import streams
from maskspec_strategies.recipe import NO_DEFAULT

SHORT = 16
_LONG = 100
_SWEPT = ("model.future", "model.target")
_SAMPLED_CUTS = 3


@dataclass
class Audit:
    model: Model
    shape: Shape
    pinned: Sequence[int] | None
    pad_sides: tuple[str, ...]
    tallies: dict[str, Tally]
    sweep_seconds: float
    """How long the cuts that no proof covers may take at one length, beyond a few."""
    findings: dict[str, tuple[Setting, Finding]] = field(default_factory=dict)
    proofs: dict[tuple[int, str, str], Proof] = field(default_factory=dict)
    """By length, kind of scene and mode."""
    moving: set[str] = field(default_factory=set)
    """The streams that were seen to move the output."""
    blurred: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    dtypes: set[str] = field(default_factory=set)
    unavailable: dict[str, str] = field(default_factory=dict)
    """Why a mode, or float64, gave no evidence."""
    notes: dict[str, str] = field(default_factory=dict)
    """By topic, so that each is said once."""
    _swept: set[tuple[int, str, str]] = field(default_factory=set)
    _deadline: float = 0.0

    def scenes(self, length: int, salt: int = 0, rows: int | None = None) -> dict[str, Scene]:
        """A mask can be lost when `valid` is absent, all true, or padded: so each is a scene."""
        model = self.model
        generator = np.random.default_rng([model.sandbox.seed, length, salt])
        batch = streams.plain(model.streams, rows or rows_at(length), length, generator)
        optional = frozenset(
            name for name, default in model.takes.items() if default is not NO_DEFAULT
        )
        batches = {"plain": batch}
        if optional:
            batches["bare"] = replace(batch, omitted=optional)
        if "valid" in model.takes and self.pad_sides:
            batches["padded"] = streams.padded(batch, self.pad_sides)
        if model.takes.keys() - {"valid"}:
            batches["packed"] = streams.packed(batch)
            if "valid" in optional:
                batches["packed, bare"] = replace(batches["packed"], omitted=frozenset({"valid"}))
        redraw = partial(streams.redrawn, model.streams, generator)
        return {
            kind: Scene(model.streams, batch, self.shape.lag, redraw, self.pinned, self.pad_sides)
            for kind, batch in batches.items()
        }

    @property
    def open_laws(self) -> list[Law]:
        return [tally.law for tally in self.tallies.values() if tally.law.id not in self.findings]

    def run(self) -> None:
        for length in self.shape.lengths:
            self._deadline = monotonic() + self.sweep_seconds
            settings = SETTINGS if length == self.shape.lengths[0] else AT_EVERY_LENGTH
            for salt, setting in enumerate(settings if self.model.sandbox.modules else self._few()):
                self._run_setting(setting, length, salt)
            if length == self.shape.lengths[0] and (peaked := self._peaked(length)):
                self._run_setting(peaked, length, len(settings))

    def _peaked(self, length: int) -> Setting | None:
        """The scale that takes attention scores past 1e5, as training can. Norms make it large."""
        setting = Setting(wide="float64" not in self.unavailable, scale=12)
        scenes = self.scenes(length)
        if not any(
            self._is_due(law, setting, length, kind)
            for law in self.open_laws
            if law.id in PROVABLE
            for kind in scenes
        ):
            return None
        power, previous = 4.0, None  # Scores grow as some power of the scale.
        for _ in range(5):
            try:
                self.model.sandbox.enter(setting)
                peak = self.model.run(scenes["plain"].batch).peak
            except (Refusal, MemoryError):
                return None
            if not 0 < peak < np.inf or 2e5 < peak < 2e6:
                return setting if 0 < peak < np.inf else None
            if previous and peak != previous[1]:
                power = max(np.log(peak / previous[1]) / np.log(setting.scale / previous[0]), 1)
            previous = setting.scale, peak
            scale = float(f"{setting.scale * (6e5 / peak) ** (1 / power):.2g}")
            if scale == setting.scale or not 1 < scale < 1e5:
                return None
            setting = replace(setting, scale=scale)
        return None

    def _few(self) -> list[Setting]:
        """With no module there is no mode to set, and no weight to move."""
        if self.model.arrays != "torch":
            return [AS_GIVEN]
        return [
            replace(AS_GIVEN, gradients=on, wide=wide)
            for wide in (False, True)
            for on in (False, True)
        ]

    def _run_setting(self, setting: Setting, length: int, salt: int) -> None:
        work = {
            kind: (scene, laws)
            for kind, scene in self.scenes(length, salt).items()
            if (laws := [law for law in self.open_laws if self._is_due(law, setting, length, kind)])
        }
        if not work:
            return
        judge = Judge(self.model)
        try:
            self.model.sandbox.enter(setting)
            self.dtypes.add(judge.baseline(next(iter(work.values()))[0].batch).dtype)
        except (Refusal, MemoryError, RuntimeError) as error:
            topic = setting.mode if setting.scale == 1 else "scaled weights"
            topic = "float64" if setting.wide and setting.mode not in self.unavailable else topic
            self.unavailable.setdefault(topic, str(error))
            if setting.wide and (setting.scale != 1 or not self._is_proved_at(length)):
                self._run_setting(replace(setting, wide=False), length, salt + len(SETTINGS))
            return
        for kind, (scene, laws) in work.items():
            with suppress(Refusal):  # The scene's own law meets the refusal again, and reports it.
                self._control(judge, scene)
                self._prove(judge, scene, kind)
            for law in laws:
                if law.id not in self.findings:
                    cuts = self._cuts(law, setting, scene, kind) if law.id in _SWEPT else ()
                    self._try(judge, law, replace(scene, cuts=cuts), kind)

    def _is_proved_at(self, length: int) -> bool:
        proofs = [proof for key, proof in self.proofs.items() if key[0] == length]
        return bool(proofs) and not any(proof.suspects("model.future") for proof in proofs)

    def _is_due(self, law: Law, setting: Setting, length: int, kind: str) -> bool:
        """Spend calls where they can show something that no other call does."""
        own_scenes = {"model.padding": ("padded",), "model.documents": ("packed", "packed, bare")}
        proof = self.proofs.get((length, kind, setting.mode))
        proved = proof is not None and law.id in PROVABLE and not proof.suspects(law.id)
        first_length = length == self.shape.lengths[0]
        if law.id in own_scenes and kind not in own_scenes[law.id]:
            return False
        if law.id in ("model.length", "model.cache", "model.repeatable"):
            if kind != (
                "bare"
                if law.id == "model.length" and setting.gradients and self._has_bare
                else "plain"
            ):
                return False
            # In training, running statistics and codebooks are meant to move, and caches are off.
            if setting.training and law.id != "model.length":
                return False
        elif kind in ("bare", "packed, bare") and not first_length and law.id not in own_scenes:
            return kind == "bare" and law.id in _SWEPT and not (proved and setting.wide)
        if setting.scale != 1:
            return not proved and (first_length or law.id in PROVABLE)
        if law.id in _SWEPT:  # A proof covers what float64 is there for.
            return not (proved and setting.wide and length > SHORT)
        return length <= _LONG or first_length or not setting.training

    @property
    def _has_bare(self) -> bool:
        return any(default is not NO_DEFAULT for default in self.model.takes.values())

    def _control(self, judge: Judge, scene: Scene) -> None:
        """A stream that moves nothing cannot show a leak either."""
        for name in set(scene.seen("upto", "before", "all")) - self.moving:
            everywhere = scene.batch.steps >= 0
            edit = scene.edit(everywhere, [name], everywhere)
            first = judge.baseline(edit.first)
            with suppress(NoEvidence):
                gap = gap_between(first, self.model.run(edit.second), edit)
                if gap.size > min(rounding_floor(first.dtype, edit), 1e-5):
                    self.moving.add(name)

    def _prove(self, judge: Judge, scene: Scene, kind: str) -> None:
        setting = self.model.sandbox.setting
        key = scene.batch.length, kind, setting.mode
        wanted = any(law.id in PROVABLE for law in self.open_laws)
        if wanted and key not in self.proofs and not setting.wide and setting.scale == 1:
            self.proofs[key] = attempt_proof(self.model, scene, judge.baseline(scene.batch))

    def _cuts(self, law: Law, setting: Setting, scene: Scene, kind: str) -> Iterator[int]:
        """A few cuts always. Then, where the evidence is finest, all that no proof covers."""
        length = scene.batch.length
        steps = range(self.shape.first_steps[length], length - (law.id == "model.future"))
        proof = self.proofs.get((length, kind, setting.mode))
        suspects = [step for step in steps if proof is None or step in proof.suspects(law.id)]
        generator = np.random.default_rng([self.model.sandbox.seed, self.model.calls])
        if length <= SHORT and suspects:
            yield from steps
            return
        aimed = [int(step) for step in generator.permutation(suspects or steps)]
        if not suspects:  # The proof stands for the sweep. These try the user's real kernels.
            yield from aimed[: 1 if length > _LONG else 2]
            return
        yield from aimed[:_SAMPLED_CUTS]
        # Where the trace is silent or suspects every cut, one sweep has to serve all modes.
        key = length, law.id, f"{kind} {setting}" if len(suspects) <= SHORT else ""
        finest = setting.wide or "float64" in self.unavailable or self.model.arrays != "torch"
        if key in self._swept or not (finest or key[2]):
            return
        self._swept.add(key)
        for tried, cut in enumerate(aimed[_SAMPLED_CUTS:], _SAMPLED_CUTS):
            if tried > SHORT and monotonic() > self._deadline:
                self.notes[f"{law.id} {length}"] = (
                    f"{law.id} at length {length}: there was time for {tried} of {len(aimed)} "
                    "cuts, so a leak between few steps could be missed: raise seconds"
                )
                return
            yield cut

    def _try(self, judge: Judge, law: Law, scene: Scene, kind: str) -> None:
        tally, setting = self.tallies[law.id], self.model.sandbox.setting
        judge.blurred = self.blurred[law.id]
        experiment: Experiment
        for experiment in law.judge(scene):
            try:
                finding = judge.judge(experiment)
            except NoEvidence as lack:
                tally.reason = tally.reason or str(lack)
                continue
            except (Refusal, Doubt) as trouble:
                self._note_trouble(tally, experiment, trouble, kind)
                if experiment.optional:
                    continue
                return
            tally.cases += 1
            if finding:
                self.findings[law.id] = setting, finding
                return

    def _note_trouble(
        self, tally: Tally, experiment: Experiment, trouble: Exception, kind: str
    ) -> None:
        """Trouble under the user's own conditions leaves a law open. Under ours, it is noted."""
        setting = self.model.sandbox.setting
        if isinstance(trouble, Doubt):
            words = str(trouble)
        else:
            words = f"when {experiment.change or f'given a {kind} batch'}, the model {trouble}"
        if isinstance(trouble, Refusal) and experiment.optional:
            tally.reason = tally.reason or words
        elif setting == AS_GIVEN or (setting == Setting() and isinstance(trouble, Refusal)):
            tally.doubt = tally.doubt or words
        else:
            self.notes.setdefault("trouble", f"some evidence is missing ({setting}): {words}")
