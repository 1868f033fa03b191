"""Says how much of the script's real run the check saw."""

from ddp_tutorial.checking.events import LoaderPassEnded, LoopEnded, RunPlanned
from ddp_tutorial.checking.run import Run, optimizer_steps
from ddp_tutorial.instrumenting.wording import pluralize


def describe_coverage(run: Run) -> str:
    """Return a phrase such as "72 of 312 steps, in 3 of 10 epochs"."""
    if not run.steps:
        return "a run without steps"
    rank = run.ranks[0]
    loops = rank.events_of(LoopEnded)
    steps, stepped_in = len(run.steps), {step[0].loop_run for step in run.steps}
    inner = [loop for loop in loops if loop.is_innermost and loop.loop_run in stepped_in]
    outer = [loop for loop in loops if not loop.is_innermost]
    epochs = len(inner) if outer else len(run.epochs)

    saw_all_steps = steps == len(optimizer_steps(rank)) and not rank.note("unrecorded steps")
    was_shortened = any(loop.was_truncated for loop in loops) or any(
        end.was_truncated and end.backwards for end in rank.events_of(LoaderPassEnded)
    )
    if run.all_ranks_succeeded and saw_all_steps and not was_shortened:
        in_epochs = f" in {epochs:,} epochs" if epochs > 1 else ""
        return f"the whole run of {pluralize(steps, 'step')}{in_epochs}"

    planned, limit = rank.last_event(RunPlanned), ""
    if planned is None:
        planned = plan_from_loops(run, inner, outer)
        limit = "at most " if any(loop.may_end_early for loop in loops) else ""
    text = pluralize(steps, "step")
    text = f"{text} of a longer run" if was_shortened else f"the first {text}"
    if planned.steps and planned.steps > steps:
        text = f"{steps:,} of {limit}{planned.steps:,} steps"
    if epochs and planned.epochs and planned.epochs >= epochs:
        return f"{text}, in {epochs:,} of {pluralize(planned.epochs, 'epoch')}"
    return f"{text}, in {epochs:,} epochs" if epochs > 1 else text


def plan_from_loops(run: Run, inner: list[LoopEnded], outer: list[LoopEnded]) -> RunPlanned:
    """Multiply out the lengths, if the run is one loop over steps or one pair of nested loops."""
    is_simple = len({loop.loop_run.location for loop in inner}) == 1 and len(outer) <= 1
    if not is_simple or not run.all_ranks_succeeded or (len(inner) > 1 and not outer):
        return RunPlanned(None, None)
    first, epochs = inner[0], outer[0].length if outer else None
    steps = sum(step[0].loop_run == first.loop_run for step in run.steps)
    iterations = first.iterations + first.skipped_to_last
    if not outer and len(run.epochs) > 1 and steps > iterations:  # Each iteration is an epoch.
        return RunPlanned(None, first.length)
    if first.length is None or (outer and epochs is None):
        return RunPlanned(None, epochs)
    return RunPlanned(round(first.length * steps / iterations) * (epochs or 1), epochs)
