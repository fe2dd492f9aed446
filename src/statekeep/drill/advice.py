"""The likely fix for what a drill has found."""

from statekeep.drill.compare import Difference
from statekeep.errors import printable

_SEEDING = {
    "python": "random.seed(0)",
    "numpy": "numpy.random.seed(0)",
    **dict.fromkeys(("torch", "cuda", "xpu", "mps"), "torch.manual_seed(0)"),
}

_THREAD = (
    "Another thread draws from the run's loop, so the run counts and saves batches that are not trained yet. "
    "Put the prefetcher inside: run.batches(prefetch(loader))."
)
_OUTSIDE = (
    "Something outside the state carries over between steps. Put it in the state: a scheduler, a generator, or a "
    "local variable. For the count of enumerate, use run.step."
)
_DATA = (
    "If the batches differ: give run.batches the loader itself, with no prefetcher around it and no iterator shared "
    "between loops, and let a dataset or sampler keep no generator or other state of its own."
)
_HOOK = (
    "A hook, a frozen layer or another change made in a finished epoch is not made again. Make it whenever it is due, "
    "as with `if epoch >= 1`."
)
_SKIPPED = (
    "A resumed program must run the same loops from the start. Replace an epoch loop such as "
    'range(state["epoch"], n) with run.epochs(n), which does the skipping.'
)
_BEFORE_OWN_LOOP = (
    "Code between entering the run and a loop of your own runs again on the restored state. If it changes the state "
    "or draws numbers, move it before the with statement."
)
_GRADIENTS = "Gradients that an optimizer's step has used are not saved, so clear them before the next backward pass."
_OWN_LOOP = "A loop of your own must go on from run.step, and call run.save with the number of steps that are finished."

CRASH = (
    "See the output. The program must build the same state on every launch, and code after a "
    "resume must not rely on what a finished step or epoch has set up."
)
MOVING_FOLDER = "Give the run the same folder on every launch: no time, process ID or random name in it."
LOST_STEP = "See that nothing in the program removes or moves the run's steps."


def for_nondeterminism(difference: Difference) -> str:
    if difference.trace.loops_in_other_thread:
        return _THREAD
    unbroken, trace = difference.unbroken, difference.trace
    unseeded = difference.expected.state.generators_unlike(difference.found.state)
    drawn_from = unbroken.at_entry.generators_unlike(difference.expected.state)
    at_entry = set(unbroken.at_entry.entries_unlike(trace.at_entry)) & set(difference.entries)
    others = "Give a seed to each generator of your own, such as default_rng(0)"
    if at_entry:
        seeding = f"Seed the generators first: {_calls(unseeded)}. " if unseeded else ""
        return f"The state differs before the first step. {seeding}{others}, and keep the time out of the state."
    clock = "keep the clock and the order of sets out of training, and turn on deterministic kernels"
    if suspects := [name for name in unseeded if name in drawn_from]:
        return f"Training draws from a global generator that has no seed. Call {_calls(suspects)} at the start."
    return f"{others}, {clock}. Leave an entry that may differ, such as a timing, out with exclude."


def _calls(generators: list[str]) -> str:
    return ", ".join(dict.fromkeys(_SEEDING.get(name, f"the seed function of {name}") for name in generators))


def for_resuming(difference: Difference, warnings: list[str]) -> str:
    """`warnings` are those that only resumed launches gave."""
    return "\n".join([*(f"The resumed run warned: {warning}" for warning in warnings), *_causes(difference)])


def _causes(difference: Difference) -> list[str]:
    unbroken, trace, found = difference.unbroken, difference.trace, difference.found
    if trace.loops_in_other_thread:
        return [_THREAD]
    has_own_loop = all(sample.kind in ("save", "end") for sample in unbroken.samples)
    if has_own_loop and found.step <= trace.first_step and found.kind == "save":
        return [_OWN_LOOP]
    saved = [sample.state for sample in unbroken.samples if sample.step == trace.first_step]
    not_restored = [set(state.entries_unlike(trace.at_entry)) for state in saved]
    if saved and (lost := [name for name in difference.entries if all(name in names for names in not_restored)]):
        return [f"{printable(lost[0])} did not come back as it was saved. Check its object's load_state_dict."]
    if has_own_loop:
        wrap = "Wrap the loader with statekeep.resumable, and put that in the state too."
        return [_OUTSIDE, wrap, _BEFORE_OWN_LOOP, _OWN_LOOP]
    has_own_epochs = any(sample.kind == "pass" for sample in unbroken.samples)
    if has_own_epochs and difference.has_ended_early:
        return [_SKIPPED]
    causes = [_DATA, _OUTSIDE] if difference.is_out_of_step else [_OUTSIDE, _DATA]
    if any(sample.epoch or sample.passes > 1 for sample in unbroken.samples if sample.step <= trace.first_step):
        causes.append(_HOOK)
    if "torch" in found.state.generators:
        causes.append(_GRADIENTS)
    return [*causes, _SKIPPED] if has_own_epochs else causes
