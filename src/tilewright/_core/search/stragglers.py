"""Some configs are not worth waiting for.

Half the warps means twice the code for each, so the slowest configs to compile are those with few
warps. Those that spill registers as a result are also the slowest to run.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright._core.trial import Candidate, Status, Trial

# How far behind the leader a config must be expected to finish.
MARGIN = 1.1
# More than another num_stages is taken to gain.
STAGES_GAIN = 1.4
# One warp needs no barrier or shared memory to reduce, so it may gain this against any trend.
ONE_WARPS_GAIN = 2.0
# One that compiles for longer has far too much to do, unless the host is as slow with more warps.
ONE_WARPS_PATIENCE_S = 3.0
# With half the warps, a kernel that takes this share of a thread's registers spills them. It is
# then not expected to catch up, though a leader may still gain.
CROWDED = 0.75
# With no evidence either way, a compilation gets this long, and this many times the longest other.
PATIENCE_S = 4.0
PATIENCE = 4.0
# Once a step of a walk has gained this much, its other configs are neighbours of a loser. They get
# this many times the new leader's compile time.
OVERTAKEN = 1.15
OVERTAKEN_PATIENCE = 1.3
SHORTEST_COMPILE_S = 0.5  # stands for that of a config from Triton's cache


def likeliest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    """One `num_stages` of every config comes before the others, and quick compilations first."""
    siblings: dict[Any, list[Candidate]] = {}
    for candidate in candidates:
        siblings.setdefault(_without(candidate, "num_stages"), []).append(candidate)
    middles = {
        sorted(group, key=lambda c: _knob(c, "num_stages"))[len(group) // 2]
        for group in siblings.values()
    }
    return sorted(candidates, key=lambda c: (c not in middles, -_knob(c, "num_warps")))


class Evidence:
    def __init__(
        self, trials: Mapping[Candidate, Trial], max_registers: int, origin_us: float = 0.0
    ) -> None:
        """In a walk, `origin_us` is the best time before the step in hand."""
        timed = [trial for trial in trials.values() if trial.status is Status.OK]
        self._best_us = min((trial.time_us for trial in timed), default=math.inf)
        self._longest_s = max((trial.compile_s for trial in timed), default=math.inf)
        self._overtaken_s = math.inf
        if OVERTAKEN * self._best_us < origin_us:
            leader = min(timed, key=lambda trial: trial.time_us)
            self._overtaken_s = OVERTAKEN_PATIENCE * max(leader.compile_s, SHORTEST_COMPILE_S)
        self._times_us: dict[Any, float] = {}
        self._registers: dict[Any, int] = {}
        self._compile_s: dict[Any, float] = {}
        self._spillers_s: dict[Any, float] = {}  # compile times of those that are out of registers
        for trial in timed:
            group = _group(trial.candidate)
            self._times_us[group] = min(trial.time_us, self._times_us.get(group, math.inf))
            self._compile_s[group] = max(trial.compile_s, self._compile_s.get(group, 0))
            used = trial.resources.registers if trial.resources else 0
            self._registers[group] = min(used, self._registers.get(group, used))
            if trial.resources and trial.resources.spill_bytes and used >= max_registers:
                self._spillers_s[group] = max(trial.compile_s, self._spillers_s.get(group, 0))
        self._crowded = CROWDED * max_registers

    def against(self, candidate: Candidate, compiling_s: float) -> str | None:
        if compiling_s > self._overtaken_s:
            return f"still compiling after {compiling_s:.1f} s, when another had gained much"
        work, warps = _group(candidate)
        own = self._times_us.get((work, warps))
        if own and own > STAGES_GAIN * self._best_us:
            return f"{own / self._best_us:.1f}x the leader's time with another num_stages"
        is_open = own or (warps == 1 and self._one_warp_may_surprise(work, compiling_s))
        if not is_open and (reason := self._from_more_warps(work, warps)):
            return reason
        # Twice the code takes at most twice as long, unless far more of it spills.
        if 0 < 2 * self._spillers_s.get((work, 2 * warps), 0) < compiling_s and not is_open:
            return f"spills with {2 * warps} warps, and still compiling after {compiling_s:.1f} s"
        if compiling_s > max(PATIENCE_S, PATIENCE * self._longest_s):
            return f"still compiling after {compiling_s:.1f} s"
        return None

    def _one_warp_may_surprise(self, work: Any, compiling_s: float) -> bool:
        """It may if two or four warps have registers to spare. fla's inverse spills with two."""
        for group in self._times_us.keys() & {(work, 2), (work, 4)}:
            is_close = self._times_us[group] < ONE_WARPS_GAIN * self._best_us
            patience_s = max(ONE_WARPS_PATIENCE_S, PATIENCE * self._compile_s[group])
            if is_close and self._registers[group] <= self._crowded and compiling_s < patience_s:
                return True
        return False

    def _from_more_warps(self, work: Any, warps: int) -> str | None:
        for halvings in (1, 2):
            more = warps << halvings
            if not (time_us := self._times_us.get((work, more))):
                continue
            # Time is taken to be convex in the warps: halving them gains less than it did before.
            factor = time_us / self._times_us.get((work, 2 * more), math.inf)
            if self._registers[work, more] > self._crowded:
                factor = max(factor, 1)
            if time_us * factor**halvings > MARGIN * self._best_us:
                return f"{time_us / self._best_us:.1f}x the leader's time with {more} warps"
            break
        return None


def _group(candidate: Candidate) -> tuple[Any, int]:
    return _without(candidate, "num_warps", "num_stages"), _knob(candidate, "num_warps")


def _without(candidate: Candidate, *names: str) -> Any:
    return tuple(param for param in candidate.params if param[0] not in names)


def _knob(candidate: Candidate, name: str) -> int:
    return int(dict(candidate.params).get(name) or 0)
