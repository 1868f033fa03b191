# Written by `ddp-tutorial job k8s-job`, format 1.
# Start:  kubectl apply -f THIS_FILE
# Remove: kubectl delete job,service,configmap -l ddp-job=train-ddp
apiVersion: v1
kind: Service
metadata:
  name: train-ddp
  labels:
    ddp-job: train-ddp
spec:
  # Headless: it only gives pods DNS names, such as train-ddp-0.train-ddp.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    ddp-job: train-ddp
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-ddp
  labels:
    ddp-job: train-ddp
spec:
  # Give each pod an index, and a host name made from it.
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # One crash fails every pod, and each pod counts.
  backoffLimit: 10
  # Let a pod finish saving before replacing it.
  podReplacementPolicy: Failed
  # Do not count an evicted pod as a failure.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    metadata:
      labels:
        ddp-job: train-ddp
    spec:
      subdomain: train-ddp
      restartPolicy: Never
      # The time between SIGTERM and SIGKILL, in which to save.
      terminationGracePeriodSeconds: 60
      containers:
        - name: pytorch
          image: "pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime"
          command:
            - sh
            - "-c"
            - |
              if [ ! -w . ]; then
                echo "User `id -u` cannot write to /data: `ls -ldn .`" >&2
                echo "Pass --fs-group with a group that can, or ask for write access." >&2
                exit 1
              fi
              exec "$@"
            - sh
            - python3
            - "-c"
            - |
              import os, socket, sys, torch
              found = torch.cuda.device_count() if torch.cuda.is_available() else 0
              if found < int(sys.argv[1]):
                  node = os.environ.get("NODE_NAME") or socket.gethostname()
                  sys.exit(f"{node}: torch {torch.__version__} sees {found} of {sys.argv[1]} GPUs. "
                           "Check nvidia-smi on that node, and that this torch is built for its driver.")
              os.execvp(sys.argv[2], sys.argv[2:])
            - "2"
            - torchrun
            - --nnodes=2
            - --nproc-per-node=2
            - "--node-rank=$(JOB_COMPLETION_INDEX)"
            - --master-addr=train-ddp-0.train-ddp
            - --master-port=29500
            - "--"
            - /files/train_ddp.py
          workingDir: /data
          env:
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
              value: "60"
            - name: OMP_NUM_THREADS
              value: "4"
            - name: NCCL_DEBUG
              value: WARN
            - name: TORCH_FR_BUFFER_SIZE
              value: "2000"
            - name: TORCH_FR_DUMP_TEMP_FILE
              value: /data/nccl_trace_train-ddp_rank_
            - name: TORCH_NCCL_DUMP_ON_TIMEOUT
              value: "1"
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            requests:
              cpu: "8"
              memory: "16Gi"
            limits:
              cpu: "8"
              memory: "16Gi"
              nvidia.com/gpu: "2"
          volumeMounts:
            - name: files
              mountPath: /files
            - name: shm
              mountPath: /dev/shm
            - name: data
              mountPath: /data
      volumes:
        - name: files
          configMap:
            name: train-ddp
        - name: shm
          # DataLoader workers and NCCL need more than the default 64 MB.
          emptyDir:
            medium: Memory
        - name: data
          persistentVolumeClaim:
            claimName: results
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: train-ddp
  labels:
    ddp-job: train-ddp
# The script, which the pods see under /files.
data:
  train_ddp.py: |
    """Train a model with DistributedDataParallel (DDP), on one GPU or on many.

    One GPU:
        python train_ddp.py --precision bf16
    One node, with a rank for each GPU:
        torchrun --standalone --nproc-per-node=gpu train_ddp.py --precision bf16
    Two nodes (run this on each, with N = 0 or 1, and node 0's address as NODE_0):
        torchrun --nnodes=2 --nproc-per-node=gpu --node-rank=N --master-addr=NODE_0 \\
            train_ddp.py --precision bf16
    Two ranks on a laptop:
        torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 train_ddp.py --device cpu

    To train your own model, edit the section "Your part", and read "Training" to see what runs. The
    sections after those are plumbing, which you can use without reading it.
    Left out: resuming and torch.compile (see train_resumable.py), and gradient accumulation.
    """

    import argparse
    import io
    import itertools
    import math
    import multiprocessing
    import os
    import random
    import socket
    import sys
    import time
    from collections.abc import Iterator
    from contextlib import contextmanager, nullcontext
    from datetime import timedelta
    from pathlib import Path
    from typing import Any

    import numpy as np
    import torch
    import torch.distributed as dist
    import torch.distributed.nn  # Imported before any process group exists, or gloo can crash at exit.
    import torch.nn.functional as F
    from filelock import FileLock, Timeout
    from torch import Tensor, nn
    from torch.amp import GradScaler
    from torch.distributed.elastic.multiprocessing.errors import record
    from torch.nn.parallel import DistributedDataParallel
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import ExponentialLR, LRScheduler
    from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

    # ----- Your part ----------------------------------------------------------------------------------


    def build_model() -> nn.Module:
        """Return your model. This one outputs a logit for each of ten classes."""
        # For a pretrained CNN, in the memory layout that is fastest on a GPU:
        # model = timm.create_model("resnet18", pretrained=True, num_classes=10)
        # return model.to(memory_format=torch.channels_last)
        return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.GELU(), nn.Linear(128, 10))


    def build_data() -> tuple[Dataset, Dataset]:
        """Return your training set and test set of (input, target) pairs. Give any split a seed."""
        # For Fashion-MNIST:
        # from torchvision import datasets, transforms
        # to_tensor = transforms.ToTensor()
        # train_set = datasets.FashionMNIST("data", train=True, transform=to_tensor, download=True)
        # test_set = datasets.FashionMNIST("data", train=False, transform=to_tensor, download=True)
        # return train_set, test_set
        generator = torch.Generator().manual_seed(0)
        labels = torch.randint(10, (5096,), generator=generator)
        patterns = 0.12 * torch.randn(10, 1, 28, 28, generator=generator)  # A faint one for each class.
        images = patterns[labels] + torch.randn(5096, 1, 28, 28, generator=generator)
        return TensorDataset(images[:4096], labels[:4096]), TensorDataset(images[4096:], labels[4096:])


    def build_optimizer(model: nn.Module, args: argparse.Namespace) -> tuple[Optimizer, LRScheduler]:
        """Return your optimizer and its learning-rate scheduler, which is stepped once per epoch."""
        optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
        scheduler = ExponentialLR(optimizer, gamma=1.0)  # A gamma of 1 keeps the rate constant.
        return optimizer, scheduler


    IGNORE_INDEX = -100  # A target with this label counts in neither the loss nor the metric.


    def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of a batch."""
        # For regression, replace the body with: return F.mse_loss(outputs, targets.view_as(outputs))
        if outputs.shape[1] == 1:
            raise ValueError("Cross-entropy of a single logit is always 0. Edit compute_loss().")
        loss = F.cross_entropy(outputs, targets, ignore_index=IGNORE_INDEX)
        return torch.where((targets != IGNORE_INDEX).any(), loss, 0.0)  # A mean of nothing is NaN.


    METRIC_NAME = "accuracy"


    def compute_metric(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | int]:
        """Return a batch's sum and count. The metric is the total sum divided by the total count."""
        # For regression: return (outputs - targets.view_as(outputs)).abs().sum(), targets.numel()
        counted = targets != IGNORE_INDEX
        correct = counted & (outputs.argmax(dim=1) == targets)
        return correct.sum(), counted.sum()


    # ----- Flags --------------------------------------------------------------------------------------


    def parse_args(argv: list[str] | None) -> argparse.Namespace:
        parser = argparse.ArgumentParser()
        parser.add_argument("--epochs", type=positive_int, default=5)
        parser.add_argument("--batch-size", type=positive_int, default=32, help="per rank")
        parser.add_argument("--lr", type=float, default=0.03, help="the learning rate")
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--out", type=Path, default="runs/train_ddp", help="the output folder")
        parser.add_argument("--workers", type=int, help="per rank; by default 0 on a CPU")
        parser.add_argument("--log-every", type=positive_int, default=50, help="in steps, per epoch")
        parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
        parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
        return parser.parse_args(argv)


    def positive_int(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
        return int(text)


    # ----- Training -----------------------------------------------------------------------------------


    def train(args: argparse.Namespace, device: torch.device) -> None:
        seed_everything(args.seed)  # The same on every rank, so that a random split is too.
        with rank_0_first():
            train_set, test_set = build_data()
            model = build_model().to(device)
        frozen_layers = find_frozen_layers(model)
        ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer, scheduler = build_optimizer(model, args)
        scaler = GradScaler(device.type, enabled=args.precision == "fp16")
        sampler: DistributedSampler = DistributedSampler(train_set, seed=args.seed, drop_last=True)
        train_loader, test_loader = build_loaders(train_set, test_set, sampler, args, device)
        check_ranks_agree(args, train_set, test_set)
        seed_everything(args.seed + 1 + dist.get_rank())  # Each rank draws its own dropout masks.

        for epoch in range(args.epochs):
            model.train()
            frozen_layers.eval()  # Undo train() for any layers that you have frozen.
            sampler.set_epoch(epoch)  # Without this, every epoch has the same order.
            loss = train_one_epoch(ddp_model, train_loader, optimizer, scaler, args, device)
            scheduler.step()
            log(f"Epoch {epoch} | Steps: {len(train_loader)} | Loss: {loss:.4f}")

        if dist.get_rank() == 0:
            save_model(model, args.out / "model.pt")
        total, count = evaluate(model, test_loader, args.precision, device)
        log(format_metric(total, count))


    def train_one_epoch(
        ddp_model: nn.Module,
        loader: DataLoader,
        optimizer: Optimizer,
        scaler: GradScaler,
        args: argparse.Namespace,
        device: torch.device,
    ) -> float:
        """Take a step on each batch, and return the epoch's mean loss over all ranks."""
        world_size = dist.get_world_size()
        loss_sum = torch.zeros((), device=device)
        start = time.perf_counter()
        for step, (inputs, targets) in enumerate(loader, start=1):
            inputs = inputs.to(device, non_blocking=True)
            targets = targets.to(device, non_blocking=True)

            optimizer.zero_grad()
            with autocast(args.precision, device):
                loss = compute_loss(ddp_model(inputs), targets)
            scaler.scale(loss).backward()  # DDP averages the gradients during the backward pass.
            scaler.step(optimizer)  # Unless the precision is fp16, this is just optimizer.step().
            scaler.update()

            loss_sum += loss.detach()  # It stays on the device, because reading it waits for the GPU.
            if step % args.log_every == 0 or step == len(loader):
                loss_share = loss_sum / (step * world_size)
                dist.all_reduce(loss_share)
                mean_loss = require_finite(loss_share.item(), "loss")
                require_finite_gradients(scaler)
                speed = step * args.batch_size * world_size / (time.perf_counter() - start)
                log(f"  step {step}/{len(loader)} | loss {mean_loss:.4f} | {speed:,.0f} samples/s")
        return mean_loss


    @torch.no_grad()
    def evaluate(
        model: nn.Module, loader: DataLoader, precision: str, device: torch.device
    ) -> tuple[float, float]:
        """Return the metric's sum and count. Every rank must call this, with the unwrapped model."""
        model.eval()
        for buffer in model.buffers():  # BatchNorm's statistics differ by rank, and rank 0's are saved.
            dist.broadcast(buffer, src=0)
        totals = torch.zeros(2, dtype=torch.float64, device=device)
        for inputs, targets in loader:
            with autocast(precision, device):
                outputs = model(inputs.to(device, non_blocking=True))
                batch_sum, batch_count = compute_metric(outputs, targets.to(device, non_blocking=True))
            totals[0] += batch_sum
            totals[1] += batch_count
        dist.all_reduce(totals)
        total, count = totals.tolist()
        return require_finite(total, METRIC_NAME), count


    def build_loaders(
        train_set: Dataset,
        test_set: Dataset,
        sampler: DistributedSampler,
        args: argparse.Namespace,
        device: torch.device,
    ) -> tuple[DataLoader, DataLoader]:
        train_loader = DataLoader(
            train_set,
            batch_size=args.batch_size,
            sampler=sampler,
            drop_last=True,  # BatchNorm can fail on a last batch of one sample.
            num_workers=args.workers,
            persistent_workers=args.workers > 0,
            pin_memory=device.type == "cuda",
        )
        if len(train_loader) == 0:
            raise SystemExit("The training samples do not fill one step. Lower --batch-size.")
        test_loader = DataLoader(
            test_set,
            batch_size=args.batch_size,
            sampler=indices_for_this_rank(test_set),
            num_workers=args.workers,
            pin_memory=device.type == "cuda",
        )
        return train_loader, test_loader


    def indices_for_this_rank(test_set: Any) -> range:
        """Split a test set between the ranks. DistributedSampler would pad it with repeated samples."""
        return range(dist.get_rank(), len(test_set), dist.get_world_size())


    TIMEOUT = timedelta(minutes=10)  # How long a rank waits for the others, also while one downloads.


    def init_distributed(device: torch.device) -> None:
        backend = "nccl" if device.type == "cuda" else "gloo"
        gpu = device if device.type == "cuda" else None
        if "WORLD_SIZE" in os.environ:  # torchrun has described the job in environment variables.
            with require_same_device_type(device):
                dist.init_process_group(backend, timeout=TIMEOUT, device_id=gpu)
        else:  # Plain python runs a job of one rank.
            store = dist.HashStore()
            dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=gpu)
        log_placement(device)


    @record  # If a rank fails, torchrun's final report shows its traceback.
    def main(argv: list[str] | None = None) -> None:
        args = parse_args(argv)
        device = choose_device(args.device)
        configure_workers(args, device)
        init_distributed(device)
        with lock_folder(args.out) if dist.get_rank() == 0 else nullcontext():
            train(args, device)
        dist.destroy_process_group()  # Only after train() has freed DDP, or gloo can hang at exit.


    # ----- Devices and ranks --------------------------------------------------------------------------


    def choose_device(requested: str) -> torch.device:
        """Return this rank's GPU. "auto" gives the CPU only if the node has no GPU at all."""
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if requested == "cpu" or (requested == "auto" and gpus == 0):
            return torch.device("cpu")
        if gpus == 0:
            raise SystemExit("torch sees no GPU on this node. Check nvidia-smi, or use --device cpu.")
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if ranks > gpus:
            raise SystemExit(
                f"{ranks} ranks on this node but {gpus} GPUs. "
                f"Use --nproc-per-node={gpus}, or --device cpu."
            )
        # Slurm can show each rank only its own GPU, which then has index 0.
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        # cuDNN times its convolution algorithms on the first batch, and keeps the fastest.
        torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
        return device


    @contextmanager
    def require_same_device_type(device: torch.device) -> Iterator[None]:
        """Stop the job if only some nodes have GPUs. NCCL and gloo would wait for each other."""
        store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
        store.set(f"device type {rank}", device.type)
        types = store.multi_get([f"device type {peer}" for peer in range(world_size)])
        if len(set(types)) > 1:
            raise SystemExit(
                f"Rank {types.index(b'cpu')} has no GPU, but other ranks do. "
                "Check nvidia-smi on its node, or use --device cpu on every node."
            )
        yield  # Rank 0 may be hosting the store, so keep it open while the ranks connect.


    @contextmanager
    def rank_0_first() -> Iterator[None]:
        """Run the block in three turns, so that no two ranks download the same file at once."""
        if dist.get_rank() == 0:
            turn = 0
        elif os.environ.get("LOCAL_RANK") == "0":  # One rank per node, in case disks are not shared.
            turn = 1
        else:
            turn = 2
        for _ in range(turn):
            dist.barrier()
        yield
        for _ in range(2 - turn):
            dist.barrier()


    def check_ranks_agree(args: argparse.Namespace, train_data: Any, test_data: Any) -> None:
        """Stop the job if the nodes differ in a way that would silently spoil it, or make it hang."""
        values = {name: value for name, value in vars(args).items() if isinstance(value, int | float)}
        del values["workers"]  # Its default depends on the node.
        values["precision"] = args.precision
        values["the size of the training data"] = len(train_data)
        values["the size of the test data"] = len(test_data)
        all_values = gather_from_ranks(values)
        for rank, other_values in enumerate(all_values):
            for name, expected in all_values[0].items():
                if other_values.get(name) != expected:
                    raise SystemExit(
                        f"The ranks disagree on {name}: rank 0 has {expected}, and rank {rank} has "
                        f"{other_values.get(name)}. Give every node the same flags and data."
                    )


    def gather_from_ranks(value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values


    def log_placement(device: torch.device) -> None:
        backend = "nccl" if device.type == "cuda" else "gloo"
        rank = f"Rank {dist.get_rank()} of {dist.get_world_size()}"
        # One write, with its newline, so that the lines of different ranks cannot run together.
        print(f"{rank} on {socket.gethostname()}: {device}, {backend}\n", end="", flush=True)


    # ----- Saving files safely ------------------------------------------------------------------------


    def save_model(model: nn.Module, path: Path) -> None:
        weights = cpu_weights(model)
        rename_existing(path)
        save_atomically(weights, path)


    def cpu_weights(model: nn.Module) -> dict[str, Tensor]:
        """Copy the state_dict to the CPU, so that it loads anywhere. Tied weights stay tied."""
        require_finite_weights(model)
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=False)


    def rename_existing(path: Path) -> None:
        """Rename an existing model.pt to model.1.pt, or to the next free number."""
        if path.exists():
            names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
            new_path = next(name for name in names if not name.exists())
            path.rename(new_path)
            log(f"Kept the earlier {path.name} as {new_path}")


    def save_atomically(contents: Any, path: Path) -> None:
        """Save to a temporary file and rename it, so that a crash never leaves half a file."""
        partial_path = path.with_name(f"{path.name}.partial")
        with partial_path.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)


    @contextmanager
    def lock_folder(out: Path) -> Iterator[None]:
        """Create the output folder, and keep other jobs out of it for as long as this one lives."""
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(out / ".lock").acquire(timeout=10)  # A killed job needs time to let go.
        except Timeout:
            raise SystemExit(f"Another job is writing to {out}. Change --out.") from None
        with lock:
            yield


    # ----- Refusing NaN and inf -----------------------------------------------------------------------


    def require_finite(value: float, name: str) -> float:
        if not math.isfinite(value):
            raise SystemExit(f"The {name} is {value}. Lower --lr, or look for NaN or inf in the data.")
        return value


    def require_finite_gradients(scaler: GradScaler) -> None:
        """The scaler skips a step with NaN gradients and halves its scale, even if it is every step."""
        if scaler.get_scale() < 0.001:
            raise SystemExit("The gradients are always NaN or inf. Lower --lr, or change --precision.")


    def require_finite_weights(model: nn.Module) -> None:
        """The last update can spoil the weights although every loss so far was finite."""
        # An attention mask may rightly hold -inf, so the buffers' negative values are not checked.
        buffers = [buffer.clamp(min=0) for buffer in model.buffers() if buffer.is_floating_point()]
        require_finite_tensors([*model.parameters(), *buffers])


    def require_finite_tensors(tensors: list[Tensor]) -> None:
        if sum((~tensor.isfinite()).sum() for tensor in tensors) > 0:
            raise SystemExit("Training has produced NaN or inf, which was not saved. Lower --lr.")


    # ----- Small helpers ------------------------------------------------------------------------------


    def seed_everything(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)


    def autocast(precision: str, device: torch.device) -> torch.autocast:
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16
        return torch.autocast(device.type, dtype=dtype, enabled=precision != "fp32")


    def configure_workers(args: argparse.Namespace, device: torch.device) -> None:
        """Choose a default for --workers, which is 0 on a CPU because the model needs the cores."""
        if args.workers is None and device.type == "cpu":
            args.workers = 0
        elif args.workers is None:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's ranks share the cores.
            args.workers = min(max(cores - 1, 1), 16)  # One core is left to drive the GPU.
        # Python 3.14 uses a fork server, which cannot pass lambdas to workers, and dies on SIGTERM.
        if sys.platform == "linux":
            multiprocessing.set_start_method("fork", force=True)


    def find_frozen_layers(model: nn.Module) -> nn.Module:
        """Collect the layers that are both frozen and in eval mode, so that they can stay that way."""
        frozen_layers = nn.ModuleList()
        for layer in model.modules():
            trainable = [parameter.requires_grad for parameter in layer.parameters()]
            if not layer.training and trainable and not any(trainable):
                frozen_layers.append(layer)
        return frozen_layers


    def log(message: str) -> None:
        if dist.get_rank() == 0:
            print(message, flush=True)


    def format_metric(total: float, count: float) -> str:
        if count == 0:
            return "There is no test data, so the model was not evaluated."
        return f"Test {METRIC_NAME}: {total / count:.4f} ({total:.10g}/{count:.0f})"


    if __name__ == "__main__":
        main()
