"""On a GPU, matrix work in float32 leaves the tensor cores unused."""

from ddp_tutorial.profiling.diagnoses.finding import Finding, format_duration
from ddp_tutorial.profiling.measurements import FORWARD
from ddp_tutorial.profiling.timings import Timings

# The ratios of the peak rates in NVIDIA's data sheets for the A100 and the H100.
BF16_SPEEDUP_OVER_FP32 = 16
BF16_SPEEDUP_OVER_TF32 = 2
FIX = (
    'Run the forward pass under torch.autocast("cuda", dtype=torch.bfloat16). Before the A100 '
    "generation, use float16 with a GradScaler."
)


def diagnose(timings: Timings) -> Finding | None:
    rank = int(timings.own_seconds.mean(axis=1).argmax())
    work = timings.ranks[rank].gpu_work
    if work is None:
        return None
    saving = work.fp32_seconds * (1 - 1 / BF16_SPEEDUP_OVER_FP32)
    saving += work.tf32_seconds * (1 - 1 / BF16_SPEEDUP_OVER_TF32)
    evidence = (
        "Matrix multiplications and convolutions on float32 tensors take "
        f"{format_duration(work.fp32_seconds + work.tf32_seconds)} of each step. "
    )
    if work.fp32_seconds >= work.tf32_seconds:
        evidence += "That leaves the tensor cores unused."
    else:
        evidence += "They use the tensor cores in TF32, at half the rate of bfloat16."
    return Finding(
        timings.location(rank, FORWARD), evidence, FIX, min(saving, timings.step_seconds)
    )
