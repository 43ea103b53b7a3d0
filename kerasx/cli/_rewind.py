"""`kerasx rewind`."""

from kerasx.checkpoints import _reading
from kerasx.checkpoints._rewind import check_is_stopped, rewind
from kerasx.checkpoints._saved_run import SavedRun, one_run
from kerasx.checkpoints._storage._format import State
from kerasx.cli._text import counted, name_of, say

_MOST_LISTED = 3


def run(path: str, epoch: int | None, step: int | None, phase: int | None, force: bool) -> None:
    saved = _reading.read(one_run, path, None)
    check_is_stopped(saved, force)
    target = _target(saved, epoch, step, phase)
    rewound = rewind(saved, target, force)
    if not rewound.states:
        return say(f"The run is at {_point(target)} already.")
    folders = " and ".join(map(name_of, rewound.folders))
    say(f"Set {counted(len(rewound.states), 'later state')} aside in {folders}")
    if files := list(map(name_of, rewound.keras_files)):
        listed = ", ".join(files[:_MOST_LISTED] + ["..."] * (len(files) > _MOST_LISTED))
        say(f"{counted(len(files), 'later Keras file')} went there too: {listed}")
    say(f"The next start goes on from {_point(target)}.")


def _target(saved: SavedRun, epoch: int | None, step: int | None, phase: int | None) -> State:
    states = [each for each in saved.states if phase in (None, each.phase + 1)]
    for state in reversed(states):
        if state.clock.step == step or (state.clock.epoch, state.clock.batch) == (epoch, 0):
            return state
    wanted = f"--epoch {epoch}" if step is None else f"--step {step}"
    kept = ", ".join(dict.fromkeys(map(_point, saved.states))) or "none"
    in_phase = "" if phase is None else f" --phase {phase}"
    raise ValueError(f"No kept state is at {wanted}{in_phase}. The run keeps: {kept}.")


def _point(state: State) -> str:
    point = f"step {state.clock.step}" if state.clock.batch else f"epoch {state.clock.epoch}"
    return f"{point} of phase {state.phase + 1}" if state.phase else point
