"""Chooses the runs that are still needed, and groups them into waves.

A wave's inputs are written and its processes do their imports all at once. Then its runs are timed one at a
time, while the others sleep. So nothing else works during a measurement, and the imports cost about one.
"""

from results import Row, latest_on, succeeded
from runs import COMMAND, Input, Run
from targets import Target
from verdicts import outcome

MOST_ASLEEP = 16  # Each holds up to 1 GiB of the host's memory.
MOST_ASLEEP_ON_FULL_HOST = 6
DISK_GB = 55


def needed(targets: list[Target], rows: list[Row], machine: str, again: bool, skip_peer: bool) -> list[Run]:
    """Each run once. A target that another machine left half done is run whole."""
    here = {name for name, row in latest_on(machine, rows).items() if succeeded(row)}
    runs = []
    for target in targets:
        found = outcome(target, rows)
        if not again and (found.ours if skip_peer else found.is_complete):
            continue
        for run in [target.ours] if skip_peer else target.runs:
            if run.name not in here or (again and run.is_memopt):
                runs.append(run)
    return list(dict.fromkeys(runs))


def inputs_of(runs: list[Run]) -> list[Input]:
    return list(dict.fromkeys(each for run in runs for each in run.inputs))


def fits(wave: list[Run]) -> bool:
    asleep = 0
    for run in reversed(wave):
        if run.fills_host and asleep > MOST_ASLEEP_ON_FULL_HOST:
            return False
        asleep += run.program != COMMAND
    return asleep <= MOST_ASLEEP and sum(each.size_gb for each in inputs_of(wave)) <= DISK_GB


def next_wave(runs: list[Run], seconds_left: float) -> list[Run]:
    """The first runs. It leaves out those that would be prepared in vain, even if all ran twice as fast."""
    wave = runs[:1]
    for run in runs[1:]:
        if not fits([*wave, run]) or sum(each.seconds for each in wave) > 2 * seconds_left:
            break
        wave.append(run)
    return wave
