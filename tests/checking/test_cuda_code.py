"""Code written for CUDA runs under the checker, and rewritten loops keep their usual meaning."""

import textwrap
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from ddp_tutorial import check_script
from ddp_tutorial.checking import job
from ddp_tutorial.checking.launchers import arguments_for
from ddp_tutorial.checking.plan import Plan
from support import require
from support.checking import detect_hangs_sooner, edited

SNIPPETS = {
    "devices": """
        x = torch.ones(2, device="cuda").to(gpu).to(f"cuda:{gpu}", torch.half).cuda(gpu, True)
        x = x.to(device=torch.device(gpu), non_blocking=True).pin_memory().to(x.get_device())
        x = torch.zeros_like(x, device=gpu) + torch.empty(2, pin_memory=True).zero_()
        x = x.type(torch.cuda.FloatTensor).type("torch.cuda.LongTensor")
        assert (x + torch.cuda.LongTensor([1])).tolist() == [1, 1]
        assert x.is_cuda and x.device.type == "cuda"
        with torch.device("cuda"), torch.cuda.device(gpu):
            nn.Linear(2, 2).to(device=gpu)(torch.ones(2))
        generator = torch.Generator(device="cuda").manual_seed(1)
        assert isinstance(generator, torch.Generator)
        torch.randn(2, device="cuda", generator=generator)
        torch.set_default_device("cuda")
    """,
    "queries": """
        assert torch.cuda.is_available() and torch.cuda.device_count() == 2
        assert torch.cuda.current_device() == torch.accelerator.current_device_index() == gpu
        kind = torch.accelerator.current_accelerator()
        assert dist.get_default_backend_for_device(kind) == "nccl"
        assert torch.cuda.get_device_properties(gpu).total_memory >= torch.cuda.mem_get_info()[0]
        print(torch.cuda.get_device_name(), torch.cuda.max_memory_allocated(gpu))
        torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    """,
    "streams": """
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        side = torch.cuda.Stream()
        with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
            x = torch.ones(2).cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        x.record_stream(torch.cuda.current_stream())
        end.record()
        torch.cuda.synchronize()
        assert start.elapsed_time(end) >= 0
    """,
    "stream_objects": """
        side = torch.cuda.Stream(device=f"cuda:{1 - gpu}", priority=-1)
        for context in (torch.cuda.stream(stream=side), torch.cuda.StreamContext(side), side):
            with context:
                assert torch.cuda.current_device() == side.device.index == 1 - gpu
        with torch.cuda.stream(None):
            assert torch.cuda.current_stream(device=gpu) == torch.cuda.default_stream()
        assert side.cuda_stream != torch.cuda.current_stream().cuda_stream
        start = torch.Event("cuda", enable_timing=True)
        start.record()
        with torch.Stream(device="cuda") as generic:
            generic.wait_event(start)
            assert isinstance(torch.accelerator.current_stream(), torch.Stream)
        assert start.elapsed_time(generic.record_event()) >= 0
    """,
    "memory_and_profilers": """
        for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
            module.reset_peak_memory_stats()
            assert 0 < module.memory_allocated() / module.memory_reserved() <= 1
            assert module.memory_stats().get("allocated_bytes.all.peak") > 0
        assert torch.accelerator.get_memory_info() == torch.cuda.mem_get_info(device=gpu)
        torch.cuda.memory._record_memory_history(max_entries=10)
        torch.cuda.memory._dump_snapshot("memory.pickle")
        torch.cuda.check_error(torch.cuda.cudart().cudaProfilerStart())
        with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
            torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start("step"))
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CUDA]) as profiler:
            torch.ones(1).cuda()
        profiler.key_averages().table(sort_by="cuda_time_total")
        print(torch.cuda.power_draw(), torch.backends.cudnn.version(), torch.cuda.get_arch_list())
    """,
    "device_selection": """
        assert isinstance(torch.cuda.device(gpu), torch.cuda.device)
        assert torch.get_device_module() is torch.cuda
        with torch.accelerator.device_index(1 - gpu), torch.cuda.device_of(torch.ones(1).cuda()):
            assert torch.cuda.current_device() == 1 - gpu
        for wrong in ("0", "cuda", "cpu", torch.device("cuda"), torch.device("cpu"), None):
            try:
                torch.cuda.set_device(wrong)
            except (RuntimeError, ValueError):
                continue
            raise AssertionError(f"set_device accepted {wrong!r}")
        # On a GPU, a tensor's device is the GPU that it was sent to.
        torch.cuda.set_device(1 - gpu)
        torch.cuda.set_device(torch.ones(1).to(gpu).device)
        assert torch.cuda.current_device() == gpu
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # This is too late to have an effect.
        assert torch.cuda.device_count() == 2
    """,
    "rng": """
        torch.cuda.manual_seed(5)
        for options in ({"devices": [gpu]}, {}):
            with torch.random.fork_rng(**options):
                torch.manual_seed(6)
                assert torch.cuda.initial_seed() == 6
            assert torch.cuda.default_generators[gpu].initial_seed() == 5
        assert len(torch.cuda.random.get_rng_state_all()) == 2
    """,
    "mixed_precision": """
        for scaler in (torch.amp.GradScaler(growth_interval=7), torch.cuda.amp.GradScaler()):
            scaler.load_state_dict(scaler.state_dict())
            assert scaler.is_enabled() and scaler.state_dict()["scale"] == scaler.get_scale()
            assert scaler.scale(torch.ones(1)) == scaler.get_scale()
        assert torch.amp.GradScaler(growth_interval=7).state_dict()["growth_interval"] == 7
        assert torch.amp.GradScaler("cuda", enabled=False).state_dict() == {}

        layers = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LayerNorm(3), nn.Linear(3, 1)).cuda()
        halves = torch.randn(4, 2, 3, device="cuda").half()
        try:
            layers(halves)
        except RuntimeError:
            pass
        else:
            raise AssertionError("without autocast, mixed dtypes are an error on a GPU too")
        with torch.autocast("cuda", torch.float16):
            outputs = torch.zeros(4, 2, 1, dtype=torch.half, device="cuda")
            outputs[torch.arange(4)] = layers(halves)
            nn.LSTM(3, 2).cuda()(halves)
        assert torch.allclose(outputs.float(), layers(halves.float()), atol=0.01)
    """,
    "attention": """
        from torch.nn.attention import SDPBackend, sdpa_kernel

        heads = torch.ones(1, 2, 4, 8, device="cuda")
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            with sdpa_kernel(backend):
                nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
    """,
    "threads_and_checkpointing": """
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.checkpoint import checkpoint

        assert ThreadPoolExecutor().submit(lambda: torch.ones(1).cuda()).result() == 1
        for reentrant in (True, False):
            x = torch.ones(2, requires_grad=True)
            square = lambda x: (x * x + torch.ones(2, device="cuda")).sum()
            checkpoint(square, x, use_reentrant=reentrant).backward()
    """,
    "compilers": """
        for compiled in (torch.compile(model, mode="max-autotune"), torch.jit.script(model)):
            compiled(torch.ones(1, 8))
        torch.export.export(model, (torch.ones(2, 8),))
        torch.vmap(model, randomness="different")(torch.ones(3, 2, 8))
        assert torch.compile(fullgraph=True)(lambda x: x.cuda() + 1)(torch.ones(1)) == 2
    """,
    "hub_kernels": """
        os.environ["HF_HUB_OFFLINE"] = "1"
        import kernels
        from transformers import AutoModelForCausalLM, LlamaConfig

        sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
        config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained("llama")
        dist.barrier()
        for attention in ("flash_attention_2", "kernels-community/flash-attn3"):
            llama = AutoModelForCausalLM.from_pretrained(
                "llama", attn_implementation=attention, device_map={"": gpu}
            )
            assert llama.config._attn_implementation == "sdpa" and not llama.use_kernels
        try:
            kernels.get_kernel("kernels-community/activation", version=1)
        except FileNotFoundError as error:
            assert "stand-in" in str(error)
        else:
            raise AssertionError("a kernel was loaded")
    """,
    "groups": """
        group = dist.new_group(backend="nccl")
        dist.barrier(group, device_ids=[gpu])
        dist.all_reduce(mean := torch.tensor(2.0 * rank, device="cuda"), dist.ReduceOp.AVG)
        assert mean == size - 1
        assert dist.get_backend() == dist.get_backend(group) == "nccl"
        assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
        stacked = torch.empty(size, 3, device="cuda")
        dist.all_gather_into_tensor(stacked, torch.full((3,), float(rank), device="cuda"))
        shard = torch.empty(3, device="cuda")
        dist.reduce_scatter_tensor(shard, stacked, async_op=True).get_future().wait()
        assert shard.tolist() == [size * rank] * 3
        dist.reduce_scatter(shard, list(stacked + 1), async_op=True).wait()
        assert shard.tolist() == [size * (rank + 1)] * 3
        names = [None] * size
        dist.all_gather_object(names, rank)
        assert names == list(range(size))
    """,
    "python_loops": """
        class Table:
            rows = []
            for number in range(3):
                rows.append(number)

        left = 300
        while (left := left - 1) > 0:
            if left % 2:
                continue
        for number in range(300):
            pass
        else:
            number += 1
        assert (Table.rows, left, number) == ([0, 1, 2], 0, 300)
        try:
            for nothing in None:
                break
        except TypeError:
            left = "raised"
        assert left == "raised"
    """,
}


# The snippets share one run, and a failure's traceback shows which of them broke. "devices" is
# last because it changes the default device.
QUICK = [name for name in SNIPPETS if name not in ("compilers", "hub_kernels", "devices")]
QUICK.append("devices")


def check_snippets(snippets, edits):
    wrap = "ddp_model = DistributedDataParallel(model, device_ids=[gpu])"
    code = "\n".join([wrap, *(textwrap.dedent(SNIPPETS[name]) for name in snippets)])
    Path("train.py").write_text(edited("classic", {wrap: code, **edits}))
    report = check_script("train.py", nodes=1)
    assert report.exit_code == 0 and "wrong-gpu" in report["passed"], str(report)


def test_the_snippets_run():
    capturable = "AdamW(model.parameters(), torch.tensor(0.01), capturable=True, foreach=True)"
    check_snippets(QUICK, {"SGD(model.parameters(), lr=0.1)": capturable})


@pytest.mark.slow
def test_compilers_run_and_a_device_mesh_selects_the_gpu():
    mesh = 'torch.distributed.device_mesh.init_device_mesh("cuda", (size,))'
    check_snippets(["compilers"], {"torch.cuda.set_device(gpu)": mesh})


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "use_orig_params=True, sync_module_states=True"])
def test_fsdp1_runs_and_gets_no_finding(options):
    edits = {
        "ddp_model = DistributedDataParallel(model, device_ids=[gpu])": f"""
            from torch.distributed.fsdp import FullyShardedDataParallel

            ddp_model = model = FullyShardedDataParallel(model, device_id=gpu, {options})
        """,
        "if rank == 0:": "state = model.state_dict()\nif rank == 0:",
        "torch.save(model.state_dict(),": "torch.save(state,",
    }
    Path("train.py").write_text(edited("classic", edits))
    report = check_script("train.py", nodes=1)
    assert report.exit_code == 0 and not report["findings"], str(report)
    assert "same-data" in report["passed"] and "replicas-differ" not in report["passed"]


@pytest.mark.slow
def test_no_kernel_is_downloaded_from_the_hub():
    require(find_spec("transformers") and find_spec("kernels"), "transformers and kernels")
    check_snippets(["hub_kernels"], {})


@pytest.mark.slow
@pytest.mark.parametrize("device", ["gpu", "0"])
def test_the_fix_for_a_hidden_gpu_names_the_variable(device):
    edits = {
        "torch.cuda.set_device(gpu)": f"""
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            gpu = {device}
            torch.cuda.set_device(gpu)
        """
    }
    Path("train.py").write_text(edited("classic", edits))
    (finding,) = check_script("train.py", nodes=1)["findings"]
    assert finding["rule"] == "wrong-gpu"
    assert "CUDA_VISIBLE_DEVICES" in finding["message"].partition("Fix:")[2]


def test_a_node_rank_argument_gives_each_node_its_own_process_and_gpus():
    plan = Plan(Path("train.py"), ("--node=${node_rank}",), 3, 2, "python", 60)
    assert (plan.process_count, plan.gpus_per_node) == (3, 2)
    assert arguments_for(plan, 2) == ["--node=2"]
    assert arguments_for(replace(plan, launcher="torchrun"), 2) == ["--node=1"]
    one_node = replace(plan, args=())
    assert (one_node.process_count, one_node.gpus_per_node) == (1, 6)


# The ranks are forked, so that they need not import torch.
ON_EACH_NODE = {
    "import os": "import os\nimport sys",
    "def worker(rank, size):": """
        def worker(gpu, gpus):
            rank, size = int(sys.argv[1]) * gpus + gpu, 2 * gpus
    """,
    "train(gpu=rank)": "train(gpu)",
    "mp.spawn(worker, args=(gpus,), nprocs=gpus)": (
        'mp.start_processes(worker, (gpus,), gpus, start_method="fork")'
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "edits, rules",
    [
        pytest.param({}, [], id="correct"),
        pytest.param({"dist.get_rank() == 0": "gpu == 0"}, ["several-writers"], id="local_writer"),
        pytest.param({"train(gpu=rank)": "train(gpu=rank)"}, ["wrong-gpu"], id="global_gpu"),
        pytest.param({"rank=rank,": "rank=gpu,"}, ["mismatched-collectives"], id="local_rank"),
    ],
)
def test_a_script_that_spawns_ranks_on_each_node(monkeypatch, edits, rules):
    detect_hangs_sooner(monkeypatch)
    Path("train.py").write_text(edited("spawned", ON_EACH_NODE | edits))
    report = check_script("train.py", ["${node_rank}"], launcher="python")
    assert [finding["rule"] for finding in report["findings"]] == rules, str(report)
    assert report.exit_code == len(rules)
    assert "as 2 nodes of 2 ranks" in str(report)


@pytest.mark.parametrize(
    "missing",
    [
        "torch.autograd:_engine_run_backward",  # It is wrapped.
        "torch.distributed.rendezvous:_create_c10d_store",  # It is replaced.
        "torch.utils._device:DeviceContext",  # It is imported.
        "torch._C._functorch:is_functorch_wrapped_tensor",  # A hook calls it during training.
    ],
)
def test_a_torch_that_lacks_a_patched_name_stops_the_check(monkeypatch, missing):
    start = job.rank_starter()

    def start_without_the_name(folder, rank, module):
        return start(folder, rank, "support.altered_torch")

    monkeypatch.setattr(job, "rank_starter", lambda: start_without_the_name)
    Path("train.py").write_text(edited("classic", {}))
    report = check_script("train.py", [missing], nodes=1)
    assert report.exit_code == 2 and not report["passed"] and not report["findings"]
    assert f"the checker does not work with torch {torch.__version__}" in str(report)
    assert missing.partition(":")[2] in str(report) and "Traceback" not in str(report)
