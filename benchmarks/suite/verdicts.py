"""Finds a target's rows among the results, and holds them against what the target asks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from results import Row, latest_on, succeeded
from runs import Run
from targets import Agreement, Target

CONTEXT_GIB = 1.0  # allowance outside the budget, for the CUDA context and library handles
AGREEMENT, PREDICTION = 0.03, 0.10
PLANNING_S = 30


@dataclass(frozen=True)
class Outcome:
    """A target's rows, all from one machine. Hosts differ widely, so no ratio is taken between two."""

    target: Target
    rows: dict[Run, Row]

    def of(self, run: Run | None) -> Row:
        """Empty unless the run succeeded."""
        row = self.rows.get(run, {}) if run else {}
        return row if succeeded(row) else {}

    @property
    def ours(self) -> Row:
        return self.of(self.target.ours)

    @property
    def is_complete(self) -> bool:
        return all(map(self.of, self.target.runs))

    def speedup(self, peer: Run | None) -> float | None:
        return self.of(peer)["step_s"] / self.ours["step_s"] if self.ours and self.of(peer) else None


@dataclass(frozen=True)
class Check:
    holds: bool
    text: str


def outcomes(target: Target, rows: list[Row]) -> Iterator[Outcome]:
    """One for each machine that ran mem-opt, the latest first."""
    for machine in dict.fromkeys(row["machine"] for row in reversed(rows) if row["run"] == target.ours.name):
        there = latest_on(machine, rows)
        yield Outcome(target, {run: there[run.name] for run in target.runs if run.name in there})


def latest(target: Target, rows: list[Row]) -> Outcome:
    return next(outcomes(target, rows), Outcome(target, {}))


def outcome(target: Target, rows: list[Row]) -> Outcome:
    """The latest that has all its runs. An earlier success never hides that mem-opt's last run failed."""
    last = latest(target, rows)
    return next((each for each in outcomes(target, rows) if each.is_complete), last) if last.ours else last


def planning_seconds(row: Row) -> float:
    return (row["capture_seconds"] or 0) + (row["plan_seconds"] or 0)


def prediction_error(row: Row) -> float | None:
    predicted = row.get("predicted_step_seconds")
    return predicted / row["step_s"] - 1 if predicted else None


def own_checks(target: Target, ours: Row) -> Iterator[Check]:
    limit = target.budget_gib + CONTEXT_GIB
    yield Check(ours["driver_gib"] <= limit, f"driver {ours['driver_gib']:.2f} GiB of {limit:g}")
    if not all(map(is_finite, ours["losses"] + ours.get("grad_norms", []))):
        yield Check(False, "a loss or a gradient norm is not finite")
    if target.host_gib:
        yield Check(
            ours["host_gib"] < target.host_gib, f"host {ours['host_gib']:.1f} GiB of {target.host_gib}"
        )
    if target.first_step_s:
        seconds = ours["first_step_s"]
        yield Check(seconds < target.first_step_s, f"first step at {seconds:.1f} s of {target.first_step_s}")
    if target.disk_share:
        share = (ours.get("disk_bound_s") or 0) / ours["step_s"]
        yield Check(
            share >= target.disk_share, f"{share:.0%} of the disk's rate, wanted {target.disk_share:.0%}"
        )
    if target.is_predicted:
        error = prediction_error(ours)
        if error is None:
            yield Check(False, f"no prediction, in {ours['mode']} mode")
        else:
            yield Check(abs(error) <= PREDICTION, f"prediction {error:+.1%}")
    seconds = planning_seconds(ours)
    yield Check(seconds < PLANNING_S, f"planning {seconds:.1f} s ({ours['plan_seconds'] or 0:.1f} s solving)")


def is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def agrees(what: str, ours: list[float], theirs: list[float]) -> Check:
    """Compares the steps that both took."""
    pairs = list(zip(ours, theirs, strict=False))
    if not pairs or not all(is_finite(a) and is_finite(b) and b for a, b in pairs):
        return Check(False, f"{what} cannot be compared")
    worst = max(abs(a / b - 1) for a, b in pairs)
    return Check(worst <= AGREEMENT, f"{what} within {worst:.2%}")


def falls_alike(ours: list[float], theirs: list[float]) -> Check:
    """Both start from the same weights and batch, so ours must start level and fall about as far."""
    last = min(len(ours), len(theirs)) - 1
    if not all(map(is_finite, ours + theirs)):
        return Check(False, "losses cannot be compared")
    our_fall, their_fall = ours[0] - ours[last], theirs[0] - theirs[last]
    holds = abs(ours[0] - theirs[0]) < 0.15 and our_fall >= 0.8 * their_fall - 0.01
    return Check(
        holds, f"loss {ours[0]:.2f} to {ours[last]:.2f}, peer's {theirs[0]:.2f} to {theirs[last]:.2f}"
    )


def peer_checks(found: Outcome) -> Iterator[Check]:
    target, ours, theirs = found.target, found.ours, found.of(found.target.peer)
    if target.peer and (speedup := found.speedup(target.peer)):
        wanted = f", wanted {target.speedup:.3g}x" if target.speedup else ""
        yield Check(speedup >= (target.speedup or 0), f"{speedup:.2f}x {target.peer.system}{wanted}")
        if target.agreement != Agreement.NOTHING:
            losses = ours["losses"], theirs["losses"]
            yield falls_alike(*losses) if target.agreement == Agreement.FALL else agrees("losses", *losses)
    reference = found.of(target.norms_from or target.peer)
    if reference and target.agreement == Agreement.LOSSES_AND_NORMS:
        yield agrees("gradient norms", ours["grad_norms"], reference["grad_norms"])


def verdict(found: Outcome) -> tuple[str, list[str]]:
    """One of `holds`, `misses`, `failed`, `incomplete` and `not run`, and the reasons."""
    if not found.rows:
        return "not run", []
    failures = [f"{run.system} FAILED: {row['error']}" for run, row in found.rows.items() if "error" in row]
    if not found.ours:
        return "failed", failures
    checks = [*peer_checks(found), *own_checks(found.target, found.ours)]
    reasons = [f"step {found.ours['step_s']:.4g} s"]
    reasons += [check.text if check.holds else f"MISSED {check.text}" for check in checks] + failures
    reasons += [f"{run.system} not run" for run in found.target.runs if run not in found.rows]
    if not all(check.holds for check in checks):
        return "misses", reasons
    return "failed" if failures else "holds" if found.is_complete else "incomplete", reasons
