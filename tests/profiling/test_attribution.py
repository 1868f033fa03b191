"""Which phase and line the profiler charges time to, and what it concludes from the times."""

import textwrap

import pytest

from ddp_tutorial import profile_script
from ddp_tutorial.instrumenting.wording import Location
from ddp_tutorial.profiling.diagnoses import diagnose_all
from ddp_tutorial.profiling.measurements import (
    BACKWARD,
    BETWEEN,
    DATA,
    FORWARD,
    WAITING,
    Loader,
    Measurement,
    StepTimes,
)
from ddp_tutorial.profiling.measuring.attribution import Attribution
from ddp_tutorial.profiling.measuring.stacks import feeds
from ddp_tutorial.profiling.measuring.timeline import Call, Sample, Segment
from ddp_tutorial.profiling.timings import Timings

SOURCE = """\
def compute(x):
    output = model(x)  # model
    loss = criterion(output)  # criterion
    log(loss)  # log
    return loss

def run_backward(loss):
    loss.backward()  # backward

def train(self):
    warm = prepare()  # before the loop
    for path in paths:  # fetch
        rows = []
        rows.append(read(path))  # read
        self.batch = stack(
            rows, warm  # stack
        )
        self.history.append(measure())  # measure
        evaluate()  # evaluate
        with no_grad():
            target = model(self.batch)  # target
        loss = compute(self.batch) - target  # compute
        run_backward(loss)  # run backward
"""


@pytest.fixture
def at(tmp_path):
    """Return a function that makes a call stack from the comments in SOURCE."""
    file = tmp_path / "train.py"
    file.write_text(SOURCE)
    code = compile(SOURCE, str(file), "exec")
    lines = {text.partition("# ")[2]: number for number, text in enumerate(SOURCE.split("\n"), 1)}
    return lambda *comments: tuple((code, lines[comment]) for comment in comments)


def locate(stack):
    return Location(stack[-1][0].co_filename, stack[-1][1])


def attribute(*events, seconds=1.0):
    """An event is a call, or a gap between calls: the stack that was sampled in it, or None."""
    segments, samples = [], []
    for index, event in enumerate(events):
        start = index * seconds
        call = event if isinstance(event, Call) else None
        segments.append(Segment(call, 0, start, None, start, seconds))
        if isinstance(event, tuple):
            samples.append(Sample(start + seconds / 2, event))
    return Attribution(segments, samples, [0], locate)


def model_call(at):
    return Call(FORWARD, at("compute", "model"), is_training=True, is_trained_model=True)


def backward_call(at):
    return Call(BACKWARD, at("run backward", "backward"))


def test_only_the_lines_that_compute_an_argument_feed_it(at):
    lines = ("before the loop", "fetch", "read", "stack", "measure", "evaluate", "target")
    feeding = [line for line in lines if feeds(at(line), at("compute"), arguments_only=True)]
    assert feeding == ["fetch", "read", "stack"]
    assert feeds(at("target"), at("run backward"), arguments_only=False)


@pytest.mark.parametrize("line, phase", [("criterion", FORWARD), ("log", BETWEEN)])
def test_logging_in_the_function_that_returns_the_loss_is_not_the_forward_pass(at, line, phase):
    attribution = attribute(model_call(at), at("compute", line), backward_call(at))
    [charged] = [each for each in attribution.hot_lines() if each.line == at(line)[0][1]]
    assert (charged.phase, charged.seconds) == (phase, 1)


def test_a_batch_that_is_fetched_before_an_evaluation_is_still_counted(at):
    def step(*evaluation):
        fetch = Call(DATA, at("fetch"), samples=16, epoch=1)
        return fetch, *evaluation, model_call(at), backward_call(at)

    evaluation = (
        Call(DATA, at("evaluate"), epoch=2),
        Call(DATA, at("evaluate"), samples=100, epoch=2),
        Call(FORWARD, at("evaluate"), is_eval_mode=True, is_trained_model=True),
        Call(DATA, at("evaluate"), samples=100, epoch=2),  # The evaluation breaks off here.
    )
    times = attribute(*step(), *step(*evaluation), *step()).steps[0]
    assert times.loaded_samples == 48
    assert (times.seconds[DATA], times.seconds[BETWEEN]) == (3, 4)


@pytest.mark.parametrize("line, seconds", [("target", 2), ("evaluate", 1)])
def test_a_pass_without_gradients_is_part_of_the_step_if_the_loss_needs_it(at, line, seconds):
    extra = Call(FORWARD, at(line), is_trained_model=True)
    assert attribute(extra, model_call(at), backward_call(at)).steps[0].seconds[FORWARD] == seconds


def test_a_gap_too_short_for_a_sample_is_charged_like_the_same_gap_in_other_steps(at):
    events = [model_call(at), backward_call(at)]
    for sample in (None, at("read"), None):
        events += [sample, model_call(at), backward_call(at)]
    seconds = attribute(*events, seconds=0.001).steps[0].seconds
    assert (seconds[DATA], seconds[BETWEEN]) == (pytest.approx(0.003), 0)


def test_the_backward_pass_and_its_wait_have_the_same_line_inside_a_helper(at):
    backward = backward_call(at)
    lines = attribute(model_call(at), backward, Call(WAITING, backward.stack)).hot_lines()
    assert {each.location for each in lines if each.phase != FORWARD} == {locate(backward.stack)}


def findings(*ranks, workers=0, **counts):
    """Each rank is a dict that gives, for some phases, their seconds in each step."""
    measurements = []
    for rank, phases in enumerate(ranks):
        steps = [StepTimes(number, **counts) for number in range(10)]
        for step in steps:
            step.seconds |= {phase: values[step.number] for phase, values in phases.items()}
            step.loader_seconds = step.seconds[DATA]
        measurements.append(
            Measurement(
                *(rank, len(ranks), "host", "cpu", 8, 0, steps, [], []),
                loader=Loader("train.py", 1, workers, 2 * workers, False),
                gpu_work=None,
                skipped_command=None,
            )
        )
    return dict(diagnose_all(Timings(measurements)))


def test_a_straggler_must_be_slow_in_more_than_a_stray_step():
    steady = {FORWARD: [1] * 10}
    assert list(findings(steady, {FORWARD: [1.5] * 10})) == ["straggler"]
    assert findings(steady, {FORWARD: [1] * 9 + [6]}) == {}


def test_a_rare_save_on_rank_0_is_named_as_its_work():
    found = findings({FORWARD: [1] * 10, BETWEEN: [0] * 9 + [9]}, {FORWARD: [1] * 10})
    assert list(found) == ["between-steps"]
    assert found["between-steps"].evidence.startswith("Rank 0")


def test_ranks_that_both_wait_for_their_workers_have_no_straggler():
    ranks = {DATA: [9] * 10}, {DATA: [5] * 10, WAITING: [4] * 10}
    found = findings(*ranks, workers=1)
    assert list(found) == ["input-bound"]
    assert found["input-bound"].seconds == 9
    assert "straggler" in findings(*ranks, workers=0)


@pytest.mark.parametrize(
    "phase, advice",
    [(FORWARD, "broadcast_buffers"), (BACKWARD, "no_sync()"), (BETWEEN, "less often")],
)
def test_the_advice_on_a_collective_depends_on_its_phase_and_not_its_line(at, phase, advice):
    wait = Call(WAITING, at("compute"), enclosing_phase=phase)
    step = attribute(model_call(at), wait, backward_call(at)).steps[0]
    rank = {FORWARD: [1] * 10, WAITING: [1] * 10}
    waits = {name: getattr(step, name) for name in ("forward_wait_seconds", "other_wait_seconds")}
    finding = findings(rank, rank, **waits)["communication-bound"]
    assert advice in finding.fix
    assert finding.seconds == 1


@pytest.mark.slow
def test_a_compiled_step_a_closure_and_a_custom_collate_function(tmp_path):
    script = tmp_path / "train.py"
    source = """
        import time, torch
        torch._dynamo.config.error_on_recompile = True
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def slow_backend(graph, inputs):
            return lambda *args: time.sleep(0.05) or graph(*args)

        @torch.compile(backend=slow_backend)
        def compute_gradients(x):
            optimizer.zero_grad()
            model(x).sum().backward()

        def closure():
            compute_gradients(images[0])
            time.sleep(0.05)

        dataset = torch.randn(1000, 3, 4)
        for images in torch.utils.data.DataLoader(dataset, batch_size=8, collate_fn=list):
            optimizer.step(closure)
    """
    script.write_text(textwrap.dedent(source))
    report = profile_script(script, nproc_per_node=1, steps=3)
    [row] = report["table"]
    assert min(row[FORWARD], row[BETWEEN]) >= 0.045
    assert report["samples_per_second"] * report["step_seconds"] == pytest.approx(8)
