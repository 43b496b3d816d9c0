"""Carrying out the plan, and keeping what each experiment and trace shows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic

import numpy as np

from maskspec.auditing.judging import Doubt, Finding, Judge, gap_between, rounding_floor
from maskspec.auditing.model import Model, Refusal
from maskspec.auditing.peaking import peaked
from maskspec.auditing.plan import LONG, SHORT, Place, Plan, Setting
from maskspec.auditing.probing import Shape, rows_at
from maskspec.auditing.proof import Proof, attempt_proof
from maskspec.reporting.verdict import Tally
from maskspec_spec.floats import Array
from maskspec_spec.law import Law, NoEvidence
from maskspec_spec.laws.models import SCOPES
from maskspec_spec.models import Kind, Scene
from maskspec_strategies import streams
from maskspec_strategies.recipe import NO_DEFAULT

_SAMPLED_CUTS = 3
_RANDOM_BRANCH_SEEDS = 24


@dataclass
class Audit:
    model: Model
    shape: Shape
    plan: Plan
    pinned: Sequence[int] | None
    pad_sides: tuple[str, ...]
    tallies: dict[str, Tally]
    sweep_seconds: float
    """How long the cuts that no proof covers may take at one length, beyond a few."""
    findings: dict[str, tuple[Setting, int, Finding]] = field(default_factory=dict)
    """By law: the setting, the model's seed, and what was found."""
    proofs: dict[Place, Proof] = field(default_factory=dict)
    moving: set[str] = field(default_factory=set)
    """The streams that were seen to move the output."""
    blurred: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    dtypes: set[str] = field(default_factory=set)
    unavailable: dict[str, str] = field(default_factory=dict)
    """Why a mode, or float64, gave no evidence."""
    notes: dict[str, str] = field(default_factory=dict)
    """By topic, so that each is said once."""
    _swept: set[object] = field(default_factory=set)
    _queue: list[Setting] = field(default_factory=list)

    def scenes(self, length: int, salt: int = 0, rows: int | None = None) -> dict[Kind, Scene]:
        model = self.model
        generator = np.random.default_rng([model.sandbox.seed, length, salt])
        batch = streams.plain(model.streams, rows or rows_at(length), length, generator)
        optional = frozenset(name for name in model.takes if model.takes[name] is not NO_DEFAULT)
        batches = {Kind.PLAIN: batch}
        if optional:
            batches[Kind.BARE] = replace(batch, omitted=optional)
        if "valid" in model.takes and self.pad_sides:
            batches[Kind.PADDED] = streams.padded(batch, self.pad_sides)
        if model.takes.keys() - {"valid"}:
            packed = batches[Kind.PACKED] = streams.packed(batch)
            if "valid" in optional:
                batches[Kind.PACKED_BARE] = replace(packed, omitted=frozenset({"valid"}))
        redraw = partial(streams.redrawn, model.streams, generator)
        return {
            kind: Scene(model.streams, batch, self.shape.lag, redraw, self.pinned, self.pad_sides)
            for kind, batch in batches.items()
        }

    def run(self) -> None:
        for length in self.shape.lengths:
            self._queue = self.plan.settings(length)
            for salt, setting in enumerate(self._queue):  # A setting may queue a fallback.
                self._run_setting(setting, length, salt)
            if length == self.plan.first_length and self.plan.has_modules:
                self._run_peaked(length)

    def _queue_once(self, setting: Setting) -> None:
        if setting not in self._queue:
            self._queue.append(setting)

    def _run_peaked(self, length: int) -> None:
        start = Setting(wide="float64" not in self.unavailable, scale=12)
        due = (law for kind in self.scenes(length) for law in self._due(start, length, kind))
        if any(SCOPES[law.id].provable for law in due):
            setting = peaked(self.model, self.scenes(length)[Kind.PLAIN].batch, start)
            if setting:
                self._run_setting(setting, length, len(self._queue))

    def _open(self, kind: Kind) -> list[Law]:
        laws = (tally.law for tally in self.tallies.values())
        return [law for law in laws if law.id not in self.findings and kind in SCOPES[law.id].kinds]

    def _due(self, setting: Setting, length: int, kind: Kind) -> list[Law]:
        place = Place(length, kind, setting.mode)
        proof = self.proofs.get(place, Proof(length))
        laws = self._open(kind)
        return [
            law
            for law in laws
            if self.plan.is_due(SCOPES[law.id], setting, place, proof.proves(law.id))
        ]

    def _run_setting(self, setting: Setting, length: int, salt: int) -> None:
        scenes = self.scenes(length, salt)
        scenes = {kind: scene for kind, scene in scenes.items() if self._due(setting, length, kind)}
        if not scenes:
            return
        judge, self.model.seed = Judge(self.model), salt
        try:
            self.model.sandbox.enter(setting)
            if self.plan.trace_suffices(setting, length) and self._proves_all(scenes):
                return
            first = judge.baseline(next(iter(scenes.values())).batch)
        except (Refusal, MemoryError, RuntimeError) as error:
            self._fall_back(setting, str(error))
            return
        self.dtypes.add(first.dtype)
        branches = any(first.drawn) and setting.is_native and length == self.plan.first_length
        del first  # An output can be as large as the weights.
        for kind, scene in scenes.items():
            place = Place(length, kind, setting.mode)
            with suppress(Refusal):  # The scene's laws meet the refusal again, and report it.
                self._control(judge, scene)
                provable = any(SCOPES[law.id].provable for law in self._open(kind))
                if provable and setting.is_native and place not in self.proofs:
                    self.proofs[place] = attempt_proof(
                        self.model, scene, judge.baseline(scene.batch)
                    )
            for law in self._due(setting, length, kind):
                self._try(judge, law, replace(scene, cuts=self._cuts(law, place, salt)), kind)
        if branches and setting.training == setting.gradients:
            self._try_other_seeds(next(iter(scenes.items())), length)

    def _proves_all(self, scenes: dict[Kind, Scene]) -> bool:
        clear = True
        for kind, scene in scenes.items():
            place = Place(scene.batch.length, kind, self.model.sandbox.setting.mode)
            if laws := [law for law in self._open(kind) if SCOPES[law.id].provable]:
                self.proofs[place] = attempt_proof(self.model, scene, None)
                clear = clear and all(self.proofs[place].proves(law.id) for law in laws)
        return clear

    def _fall_back(self, setting: Setting, why: str) -> None:
        topic = setting.mode if setting.scale == 1 else "scaled weights"
        is_mode = not setting.wide or setting.mode in self.unavailable
        self.unavailable.setdefault(topic if is_mode else "float64", why)
        if setting.wide:
            self._queue_once(replace(setting, wide=False))
        elif setting.is_native:
            self._queue_once(replace(setting, jitter=0))

    def _try_other_seeds(self, first: tuple[Kind, Scene], length: int) -> None:
        """A model that draws numbers may choose its mask by them."""
        kind, scene = first
        for seed in range(_RANDOM_BRANCH_SEEDS):
            judge, self.model.seed = Judge(self.model), 100 + seed
            for law in self._open(kind):
                if steps := self._steps(law, length):
                    self._try(judge, law, replace(scene, cuts=[steps[seed % len(steps)]]), kind)

    def _control(self, judge: Judge, scene: Scene) -> None:
        """A stream that moves nothing cannot show a leak either."""
        for name in sorted(set(scene.seen("upto", "before", "all")) - self.moving):
            everywhere = scene.batch.steps >= 0
            edit = scene.edit(everywhere, [name], everywhere)
            first = judge.baseline(edit.first)
            with suppress(NoEvidence):
                gap = gap_between(first, self.model.run(edit.second), edit)
                if gap.size > min(rounding_floor(first.dtype, edit), 1e-5):
                    self.moving.add(name)

    def _steps(self, law: Law, length: int) -> range:
        uncut = SCOPES[law.id].uncut_steps
        return range(0) if uncut is None else range(self.shape.first_steps[length], length - uncut)

    def _cuts(self, law: Law, place: Place, salt: int) -> Iterator[int | Array]:
        """A few cuts always. Then, once in eval and once in train, all that no proof covers."""
        setting, proof = self.model.sandbox.setting, self.proofs.get(place)
        steps = self._steps(law, place.length)
        suspects = [step for step in steps if proof is None or step in proof.suspects(law.id)]
        generator = np.random.default_rng([self.model.sandbox.seed, place.length, salt])
        aimed = generator.permutation(suspects or steps).tolist()
        if not suspects:  # The proof stands for the sweep. These try the user's real kernels.
            yield from aimed[: 1 if place.length > LONG or self.plan.is_large else 2]
        elif len(suspects) <= SHORT:
            yield from suspects
        else:
            yield from aimed[:_SAMPLED_CUTS]
            finest = setting.wide or "float64" in self.unavailable or not self.plan.is_torch
            sweep = law.id, place.length, setting.training
            if finest and sweep not in self._swept:
                self._swept.add(sweep)
                yield from self._sweep(law, place.length, aimed)

    def _sweep(self, law: Law, length: int, cuts: list[int]) -> Iterator[Array]:
        # Where rows are known to be apart, each row of a call tries a cut of its own.
        apart = "model.rows" in self.tallies and "model.rows" not in self.findings
        at_once = rows_at(length) if apart else 1
        deadline = monotonic() + self.sweep_seconds / (1 + self.plan.has_modules)
        for tried in range(_SAMPLED_CUTS, len(cuts), at_once):
            if tried > SHORT and monotonic() > deadline:
                self.notes[f"{law.id} {length}"] = (
                    f"{law.id} at length {length}: there was time for {tried} of {len(cuts)} "
                    "cuts, so a leak between few steps could be missed: raise seconds"
                )
                return
            yield np.resize(cuts[tried : tried + at_once], (at_once, 1))

    def _try(self, judge: Judge, law: Law, scene: Scene, kind: Kind) -> None:
        tally, setting = self.tallies[law.id], self.model.sandbox.setting
        judge.blurred = self.blurred[law.id]
        for experiment in law.judge(scene):
            try:
                finding = judge.judge(experiment)
            except NoEvidence as lack:
                tally.reason = tally.reason or str(lack)
                continue
            except Doubt as doubt:
                self._trouble(tally, str(doubt))
                return
            except Refusal as refusal:
                when = experiment.change or f"its batch is {kind.value}"
                words = f"when {when}, the model {refusal}"
                if experiment.optional:
                    tally.reason = tally.reason or words
                    continue
                self._trouble(tally, words)
                return
            tally.cases += 1
            if finding:
                self.findings[law.id] = setting, self.model.seed, finding
                return

    def _trouble(self, tally: Tally, words: str) -> None:
        """Under the user's own weights and dtype it leaves a law open. Ours may have caused it."""
        setting = self.model.sandbox.setting
        if setting.is_native and not setting.jitter:
            tally.doubt = tally.doubt or f"{words} ({setting.mode})"
            return
        self.notes.setdefault("trouble", f"some evidence is missing ({setting}): {words}")
        if setting.is_native:
            self._queue_once(replace(setting, jitter=0))
