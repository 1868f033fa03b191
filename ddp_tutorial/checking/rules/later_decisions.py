"""A rule has not passed if a branch that the shortened run never took could still break it."""

from collections import defaultdict
from dataclasses import dataclass

from ddp_tutorial.checking.events import BranchTested, Effect, LoopEnded
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import NotChecked
from ddp_tutorial.instrumenting.wording import Location, format_location


@dataclass
class UntakenBranch:
    tests: list[list[BranchTested]]  # For each rank that tested it.
    is_else: bool

    @property
    def first(self) -> BranchTested:
        return self.tests[0][0]

    @property
    def effects(self) -> Effect:
        return self.first.effects[self.is_else]

    @property
    def most_held(self) -> list[int]:
        """For each rank, how many of the conditions ever held together."""
        return [max(test.held for test in tests) for tests in self.tests]

    def varies(self, condition: int) -> bool:
        if self.first.reads_loop_state[condition]:
            return True
        for tests in self.tests:
            reached = [test for test in tests if test.held >= condition]
            if len({repr(test.operands_of(condition)) for test in reached}) > 1:
                return True
        return False

    @property
    def may_be_taken_later(self) -> bool:
        """A branch that only a setting keeps shut, such as `if args.profile`, stays shut."""
        if self.is_else:
            return any(map(self.varies, range(len(self.first.reads_loop_state))))
        return self.varies(max(self.most_held))

    def is_for_one_rank(self) -> bool:
        """Whether a condition that does not vary, such as `rank == 0`, stops all ranks but one."""
        if self.is_else:
            return len(self.tests) == 1
        return sum(map(self.varies, self.most_held)) <= 1

    def is_unanimous(self, world_size: int) -> bool:
        """Whether all ranks tested it, and compared the same numbers in it."""
        seen = {repr([(test.held, test.compared) for test in tests]) for tests in self.tests}
        return len(self.tests) == world_size and len(seen) == 1


def untaken_branches(run: Run) -> list[UntakenBranch]:
    """Return the branches that no rank took during training, and that one may take later."""
    by_location: dict[Location, dict[int, list[BranchTested]]] = defaultdict(dict)
    for rank in run.ranks:
        for test in rank.events_of(BranchTested):
            by_location[test.location].setdefault(rank.rank, []).append(test)
    loops, untaken = training_loops(run), []
    for by_rank in by_location.values():
        tests = [test for rank_tests in by_rank.values() for test in rank_tests]
        outcomes = {test.held == len(test.reads_loop_state) for test in tests}
        is_repeated = any(len({test.steps for test in each}) > 2 for each in by_rank.values())
        is_in_training = is_repeated or any(loops.intersection(t.running_loops) for t in tests)
        if is_in_training and len(outcomes) == 1:
            untaken.append(UntakenBranch(list(by_rank.values()), is_else=outcomes.pop()))
    return [branch for branch in untaken if branch.effects and branch.may_be_taken_later]


def training_loops(run: Run) -> set[Location]:
    return {loop.loop_run.location for rank in run.ranks for loop in rank.events_of(LoopEnded)}


def open_questions(run: Run) -> dict[str, NotChecked]:
    """Return the rules that a later decision could break, each with the reason."""
    if run.all_ranks_succeeded and not run.noted("truncated"):
        return {}
    rules: dict[str, NotChecked] = {}
    for branch in untaken_branches(run):
        never_taken = (
            f"the shortened run never took the branch at {format_location(branch.first.location)}"
        )
        if branch.effects & Effect.COLLECTIVE:
            reason = NotChecked(f"{never_taken}, which calls a collective")
            rules.setdefault("mismatched-collectives", reason)
        if branch.effects & Effect.SAVE:
            reason = NotChecked(f"{never_taken}, which saves a checkpoint")
            rules.setdefault("wrapped-checkpoint", reason)
            if not branch.is_for_one_rank():
                rules.setdefault("several-writers", reason)
        jumps = branch.effects & (Effect.EXIT | Effect.SKIP)
        leaves_training = jumps and branch.first.loop in training_loops(run)
        if leaves_training and not branch.is_unanimous(run.world_size):
            reason = NotChecked(f"{never_taken}, where some ranks may leave the others behind")
            rules.setdefault("uneven-steps", reason)
            rules.setdefault("mismatched-collectives", reason)
    return rules
