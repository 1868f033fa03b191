"""Lessons 08 to 10: an alternative answer to each exercise, and edits of its solution."""

import random


def from_slurm(env):
    world_size, local_rank = int(env["SLURM_NTASKS"]), int(env["SLURM_LOCALID"])
    tasks_per_node = world_size // int(env["SLURM_NNODES"])
    rank = int(env["SLURM_NODEID"]) * tasks_per_node + local_rank
    return env | {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": local_rank}


def port_for(job_id):
    return str(random.Random(job_id).randint(49152, 65535))


def master_address(job, service):
    return ".".join([job + "-0", service, "default", "svc", "cluster", "local"])


node_rank_flag = ["--node_rank", "$(JOB_COMPLETION_INDEX)"]


def agent_numbers(env):
    per_pod = env.get("PET_NPROC_PER_NODE", "auto")
    ranks_per_pod = int(per_pod) if per_pod.isdecimal() else 1
    return [int(env["WORLD_SIZE"]) // ranks_per_pod, int(env.get("PET_NODE_RANK", env["RANK"]))]


def local_rank_anywhere(env):
    outer = env.get("SLURM_LOCALID") or env.get("OMPI_COMM_WORLD_LOCAL_RANK") or "0"
    return int(env.get("LOCAL_RANK", outer))


MISTAKES = {
    "from_slurm": [
        ("NTASKS", "NNODES", "counts tasks"),
        ("PROCID", "NODEID", "unique across the whole job"),
        ("LOCALID", "PROCID", "On 2 nodes with 2 tasks each, the local ranks"),
        ('env["SLURM_LOCALID"]', 'int(env["SLURM_PROCID"]) % 2', "On 2 nodes with 3 tasks"),
        ('env["SLURM_NTASKS"]', 'int(env["SLURM_NNODES"]) * 2', "WORLD_SIZE is 6"),
    ],
    "port_for": [
        (" % 10000", "", "Job 48213507 gets port 48233507"),
        ("20000 + job_id % 10000", "1024 + job_id % 65535", "1024 to 65535"),
        (" + job_id % 10000", "", "Jobs 7 to 11"),
        ("job_id % 10000", "min(job_id, 10000)", "Jobs 48213507 to 48213511"),
        ("job_id %", "hash(str(job_id)) %", "choose different ports"),
        ("% 10000", "% 10000 / 2", "must be an int"),
    ],
    "master_address": [
        (".{service}", "", "Only that pod"),
        ("{service}", "{job}", "Service's name"),
        ("{job}-0.{service}", "{service}-0.{job}", "swapped"),
        ("-0", "-1", "second pod"),
        ("{job}", "train", "For Job `big-model-2`"),
        ("{service}", "{service}.default.svc.nowhere", "DNS cannot resolve"),
    ],
    "node_rank_flag": [
        ("$(JOB_COMPLETION_INDEX)", "${JOB_COMPLETION_INDEX}", "no shell"),
        ("$(JOB_COMPLETION_INDEX)", "0", "Both pods"),
        ("JOB_COMPLETION_INDEX", "JOB_INDEX", "no variable of that name"),
        ("rank=", "rank ", "Join the name and the value"),
        ("--node-rank=", "", "the whole flag"),
        ('"--node-rank=$(JOB_COMPLETION_INDEX)"', "0", "as a string"),
    ],
    "agent_numbers": [
        ('"PET_NNODES"', '"WORLD_SIZE"', "wait for 12"),
        ('.get("PET_NNODES", env["WORLD_SIZE"])', '["PET_NNODES"]', "1.6 does not set"),
        ('env["RANK"]', "0", "Pod 1 of 3"),
        ('env["WORLD_SIZE"]', "3", "Pod 0 of 12"),
        ('int(env["RANK"])', 'env["RANK"]', "as two ints"),
    ],
    "local_rank_anywhere": [
        ('("LOCAL_RANK", ', '("SLURM_LOCALID", "LOCAL_RANK", ', "inside srun"),
        ("name in env", "int(env.get(name, 0))", "inside srun"),
        ("int(env[name])", "env[name]", "returned the string"),
        ("int(env[name])", "1", "local rank 0 would use GPU 1"),
        ("WORLD_LOCAL_RANK", "WORLD_RANK", "Under mpirun"),
        ("return 0", "", "0 if there is no launcher"),
    ],
}
