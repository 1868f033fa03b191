"""The behaviour of `launch`, `run` and `Job` that needs a real Jupyter kernel."""

import base64
import re
import sys
import time

import psutil
import pytest

from support import ONE_NODE, eventually, is_alive, linux, words
from support.kernel import Kernel

STUCK = """
    def stuck():
        with process_group(device="cpu") as world:
            workers = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
            print("pid", os.getpid(), "pid", workers._workers[0].pid)
            if world.rank == 0:
                dist.barrier()  # zero waits here
            else:
                dist.recv(torch.zeros(1), src=0)  # one waits here
"""
LAUNCH_STILL_WORKS = "assert launch(lambda: os.environ['RANK']) == ['0', '1']"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("dossier à moi"))
    kernel.run("import psutil; children_after_import = psutil.Process().children()")
    yield kernel
    kernel.close()


def pids_in(output):
    return [int(pid) for pid in re.findall(r"pid (\d+)", output)]


def assert_shows_both_lines(report):
    zero, one = report.split("Rank 1 is at")
    assert re.search(r"Cell In\[\d+\], line 6, in stuck\n +dist.barrier\(\)  # zero waits", zero)
    assert "# one waits here" in one


def test_an_edited_class_and_a_cells_dataset_reach_dataloader_workers(kernel):
    kernel.run("""
        offset = torch.tensor(100)
        class Numbers(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return index + offset
        def scaled_by(factor):
            def total():
                loader = torch.utils.data.DataLoader(Numbers(), num_workers=2)
                return factor * sum(Net()(x).item() for x in loader)
            return total
    """)
    for sign in ("+", "-"):
        kernel.run(f"class Net(torch.nn.Module):\n    def forward(self, x): return {sign}x")
        kernel.run(f"assert launch(scaled_by(2)) == [{sign}812] * 2")


def test_ranks_can_train_after_the_kernel_has_trained(kernel):
    kernel.run("""
        def train(model):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(256, 512)).square().mean().backward()
                optimizer.step()
        net = torch.nn.Linear(512, 512)
        train(net)
        def distributed():
            dist.init_process_group("gloo")
            train(torch.nn.parallel.DistributedDataParallel(net))
            return net.weight
        first, second = launch(distributed, timeout=60)
        assert torch.equal(first, second) and not torch.equal(first, net.weight)
    """)


def test_returning_an_instance_does_not_change_the_kernels_class(kernel):
    kernel.run("""
        scale = 1
        class Scaled:
            def value(self): return scale
        returned = launch(lambda: Scaled())[0]
        scale = 2
        assert type(returned) is Scaled and Scaled().value() == 2
    """)


def test_output_arrives_while_the_ranks_run(kernel):
    kernel.send("""
        def wait_for_the_reader():
            print("waiting")
            while not os.path.exists("seen"): time.sleep(0.01)
        launch(wait_for_the_reader, timeout=60)
    """)
    early = kernel.read(until=lambda output: output.count("waiting") == 2).output
    (kernel.folder / "seen").touch()
    assert sorted(early.splitlines()) == ["[rank 0] waiting", "[rank 1] waiting"]
    assert kernel.read().error is None


def test_an_error_shows_the_cells_line_and_leaves_no_rank(kernel):
    reply = kernel.run(
        """
        def fail():
            with process_group(device="cpu") as world:
                print("pid", os.getpid())
                dist.barrier()
                if world.rank == 1:
                    {}["missing"]  # the failing line
                dist.barrier()
        launch(fail, nprocs=3)
        """,
        error="RankError",
    )
    assert "rank 1 failed first" in reply.traceback
    assert re.search(r"Cell In\[\d+\], line 6, in fail\n.*# the failing line", reply.traceback)
    assert "by peer" not in reply.traceback
    assert len(pids_in(reply.output)) == 3 and not any(map(is_alive, pids_in(reply.output)))
    kernel.run(LAUNCH_STILL_WORKS)


@pytest.mark.slow
def test_a_timeout_shows_each_ranks_line(kernel):
    kernel.run(STUCK)
    reply = kernel.run("launch(stuck, timeout=5)", error="HangError")
    assert_shows_both_lines(reply.traceback)
    assert len(pids_in(reply.output)) == 4
    eventually(lambda: not any(map(is_alive, pids_in(reply.output))), 10)
    kernel.run(LAUNCH_STILL_WORKS)


def test_an_interrupt_shows_each_ranks_line(kernel):
    kernel.run(STUCK)
    kernel.send("launch(stuck)")
    pids = pids_in(kernel.read(until=lambda output: len(pids_in(output)) == 4).output)
    eventually(lambda: all(psutil.Process(pid).status() == "sleeping" for pid in pids))
    kernel.manager.interrupt_kernel()
    reply = kernel.read()
    assert reply.error == "KeyboardInterrupt"
    assert_shows_both_lines(reply.traceback)
    eventually(lambda: not any(map(is_alive, pids)), 10)
    kernel.run(LAUNCH_STILL_WORKS)


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_progress_bars_update_and_only_their_final_state_is_saved(kernel, module):
    kernel.send(f"""
        from {module} import tqdm
        rank = lambda: int(os.environ["RANK"])
        def count():
            for step in tqdm(range(2), desc="outer", position=rank(), mininterval=0):
                for _ in tqdm(range(200), desc="inner", leave=False, disable=None, mininterval=0):
                    while not os.path.exists(f"{module}-{{step}}"): time.sleep(0.01)
                print("step", step)
        launch(count, timeout=100);
    """)

    def on_screen():
        return "".join(display["data"]["text/plain"] for display in kernel.reply.displays)

    for step in range(2):
        waiting = re.compile(rf"(?s)(.*outer[^\n]* {step}/2 .*inner[^\n]* 0/200){{2}}")
        kernel.read(until=lambda _, waiting=waiting: waiting.match(on_screen()))
        assert waiting.match(on_screen())
        (kernel.folder / f"{module}-{step}").touch()
    reply = kernel.read()
    assert reply.error is None and len(reply.displays) == 1 and on_screen() == ""
    lines = [line.partition("|")[0] for line in reply.output.splitlines()]
    endings = ("outer: 100%", "step 0", "step 1")
    assert sorted(lines) == [f"[rank {rank}] {end}" for rank in range(2) for end in endings]


@pytest.mark.parametrize(
    "cell, error, count",
    [
        ("figures = launch(draw)", None, 4),
        pytest.param("launch(draw, True, nprocs=1)", "RankError", 2, marks=pytest.mark.slow),
        pytest.param("_ = launch(draw, nprocs=1, quiet=True)", None, 0, marks=pytest.mark.slow),
    ],
    ids=["success", "failure", "quiet"],
)
def test_each_figure_appears_once(kernel, cell, error, count):
    kernel.run("""
        def draw(fail=False):
            import matplotlib.pyplot as plt
            plt.imshow(torch.rand(99, 99))
            plt.show()
            plt.close(plt.figure())
            left_open = plt.plot([1, 2])[0].figure
            assert not fail
            return left_open
    """)
    reply = kernel.run(cell, error=error)
    images = [base64.b64decode(display["data"]["image/png"]) for display in reply.displays]
    assert len(images) == count == reply.output.count("] Figure:")
    assert all(png.startswith(b"\x89PNG") and png[-8:-4] == b"IEND" for png in images)


@pytest.mark.slow
@linux
def test_importing_launch_starts_the_fork_server_and_other_imports_do_not_restart_it(kernel):
    kernel.run("""
        (server,) = children_after_import
        import torchvision, matplotlib.pyplot, torch._dynamo
        assert launch(os.getppid) == [server.pid] * 2
    """)


def click_stop_twice(kernel):
    kernel.manager.interrupt_kernel()
    time.sleep(0.03)  # Long enough for two separate signals, but the cell is still running.
    kernel.manager.interrupt_kernel()


def test_a_second_interrupt_does_not_spoil_the_report(kernel):
    kernel.run(STUCK)
    kernel.send("launch(stuck)")
    pids = pids_in(kernel.read(until=lambda output: len(pids_in(output)) == 4).output)
    eventually(lambda: all(psutil.Process(pid).status() == "sleeping" for pid in pids))
    click_stop_twice(kernel)
    reply = kernel.read()
    assert reply.traceback.startswith("KeyboardInterrupt: the ranks were stopped.")
    assert "launcher.py" not in reply.traceback
    assert_shows_both_lines(reply.traceback)
    eventually(lambda: not any(map(is_alive, pids)), 10)
    kernel.run(LAUNCH_STILL_WORKS)


@pytest.mark.parametrize(
    "cell, command",
    [
        pytest.param(
            "run(command)", f"{ONE_NODE} --nproc-per-node=2 sleeper.py", marks=pytest.mark.slow
        ),
        (
            "with Job() as job: job.start(command); job.wait_for('never')",
            words("sh", "-c", '"$0" sleeper.py & "$0" sleeper.py & wait', sys.executable),
        ),
    ],
    ids=["run with torchrun", "Job with a shell"],
)
def test_interrupting_a_command_gives_one_line_and_leaves_no_process(kernel, cell, command):
    (kernel.folder / "sleeper.py").write_text(
        "import os, time\n"
        "os.write(1, f'pid {os.getpid()} pid {os.getppid()}\\n'.encode())\n"
        "time.sleep(600)\n"
    )
    kernel.run(f"""
        from ddp_tutorial.lab import Job, run
        command = {command!r}
    """)
    kernel.send(cell)
    pids = pids_in(kernel.read(until=lambda output: len(pids_in(output)) == 4).output)
    assert len(set(pids)) == 3 and all(map(is_alive, pids))  # The command and its two children.
    click_stop_twice(kernel)
    assert kernel.read().traceback == "KeyboardInterrupt: the commands were stopped."
    assert not any(map(is_alive, pids))
    assert kernel.run("run('echo again', echo=False)").output == "again\n"


@pytest.mark.slow
@linux
def test_the_lab_starts_one_fork_server_and_killing_the_kernel_leaves_nothing_behind(tmp_path):
    kernel = Kernel(tmp_path, first_cell="import multiprocessing, os, tempfile, time, psutil")
    try:
        kernel_process = psutil.Process(int(kernel.run("print(os.getpid())").output))

        # A forked child, such as a DataLoader worker, must not start a server of its own.
        kernel.run("""
            def import_in_a_worker():
                import ddp_tutorial.lab
                assert not psutil.Process().children()
            worker = multiprocessing.get_context("fork").Process(target=import_in_a_worker)
            worker.start()
            worker.join()
            assert worker.exitcode == 0
        """)
        assert not kernel_process.children()
        kernel.run("import ddp_tutorial.lab")
        (server,) = kernel_process.children()

        # This fork outlives the kernel, and must not keep the server alive.
        kernel.run("""
            survivor = multiprocessing.get_context("fork").Process(target=time.sleep, args=[300])
            survivor.start()
        """)
        (survivor,) = set(kernel_process.children()) - {server}
        try:
            (tmp_path / "scratch").mkdir()
            kernel.send("""
                from ddp_tutorial import launch
                tempfile.tempdir = os.path.abspath("scratch")
                job = ddp_tutorial.lab.Job().__enter__()
                job.start("sh -c 'setsid sleep 600 & echo started; wait'")
                job.wait_for("started")
                def sleep_with_a_worker():
                    from torch.utils.data import DataLoader
                    batches = iter(DataLoader(range(99), num_workers=1))
                    print("sleeping")
                    time.sleep(600)
                launch(sleep_with_a_worker, nprocs=1)
            """)
            kernel.read(until=lambda output: "sleeping" in output)
            # The server, a spare, the rank, its worker, the job's reaper, sh and sleep.
            descendants = set(kernel_process.children(recursive=True)) - {survivor}
            assert len(descendants) >= 7 and list(tmp_path.glob("scratch/ddp-launch-*"))

            kernel_process.kill()

            eventually(lambda: not any(is_alive(process.pid) for process in descendants), 20)
            assert not list(tmp_path.glob("scratch/ddp-launch-*"))
        finally:
            survivor.kill()
    finally:
        kernel.close()
