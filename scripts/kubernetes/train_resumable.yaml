# Written by `ddp-tutorial job k8s-job`, format 1.
# Start:  kubectl apply -f THIS_FILE
# Remove: kubectl delete job,service,configmap -l ddp-job=train-resumable
apiVersion: v1
kind: Service
metadata:
  name: train-resumable
  labels:
    ddp-job: train-resumable
spec:
  # Headless: it only gives pods DNS names, such as train-resumable-0.train-resumable.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    ddp-job: train-resumable
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-resumable
  labels:
    ddp-job: train-resumable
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
        ddp-job: train-resumable
    spec:
      subdomain: train-resumable
      restartPolicy: Never
      # The time between SIGTERM and SIGKILL, in which to save.
      terminationGracePeriodSeconds: 60
      containers:
        - name: pytorch
          image: "pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime"
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=2
            - "--node-rank=$(JOB_COMPLETION_INDEX)"
            - --master-addr=train-resumable-0.train-resumable
            - --master-port=29500
            - "--"
            - /files/train_resumable.py
          workingDir: /data
          env:
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
              value: "60"
            - name: OMP_NUM_THREADS
              value: "4"
            - name: NCCL_DEBUG
              value: WARN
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
            name: train-resumable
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
  name: train-resumable
  labels:
    ddp-job: train-resumable
# The script, which the pods see under /files.
data:
  train_resumable.py: |
    """Train with DDP, and carry on after a kill or a signal: run the same command again.

    One GPU:    python train_resumable.py --epochs 5
    One node:   torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 train_resumable.py
    Two nodes:  on each, with N = 0 or 1, node 0's address as NODE_0, and the same data and flags:
        torchrun --nnodes=2 --nproc-per-node=2 --node-rank=N --master-addr=NODE_0 train_resumable.py
    Give torchrun --max-restarts=3 to outlive a dead rank. It passes on SIGTERM, and SIGUSR1 too if
    you give it --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1.

    On 1 or 2 ranks a resumed run equals an unbroken one bit for bit (on GPUs, with deterministic
    algorithms). On more it has the same batches and noise, but its first step rounds differently.
    The saved optimizer and schedule win over edits to the code: for new ones, change --out.

    Left out: mixed precision; NumPy's generator, unless --workers is 1 or more; a quick resume (the
    epoch's earlier batches are read again); checking the snapshot's bytes; and saving on a SIGTERM
    that is sent to the loader's workers too, as Slurm's is. Ask Slurm for SIGUSR1.
    """

    import argparse
    import os
    import random
    import signal
    from datetime import timedelta
    from pathlib import Path

    import torch
    import torch.distributed as dist
    import torch.distributed.nn  # Before any group exists, or gloo can crash as Python exits.
    from torch import nn
    from torch.distributed.elastic.multiprocessing.errors import record
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


    def build_model():
        """Replace with your own: any module that gives a score for each of two or more classes."""
        return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.GELU(), nn.Linear(128, 10))


    def build_data():
        """Replace with your own training and test sets of (input, label). Give any split a seed."""
        # For Fashion-MNIST, unzip its four files into data/FashionMNIST/raw, and use these lines:
        # from torchvision import datasets, transforms
        # options = {"root": "data", "transform": transforms.ToTensor()}
        # return datasets.FashionMNIST(**options), datasets.FashionMNIST(**options, train=False)
        generator = torch.Generator().manual_seed(0)
        labels = torch.randint(10, (5096,), generator=generator)
        patterns = 0.12 * torch.randn(10, 1, 28, 28, generator=generator)  # A faint one for each class.
        images = patterns[labels] + torch.randn(5096, 1, 28, 28, generator=generator)
        return TensorDataset(images[:4096], labels[:4096]), TensorDataset(images[4096:], labels[4096:])


    def parse_args(argv):
        parser = argparse.ArgumentParser()
        parser.add_argument("--epochs", type=int, default=5)
        parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
        parser.add_argument("--lr", type=float, default=0.03)
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--out", type=Path, default="runs/train_resumable")
        parser.add_argument("--workers", type=int, default=0, help="loader processes for each rank")
        parser.add_argument("--save-every", type=int, default=500, help="steps within an epoch")
        return parser.parse_args(argv)


    def join_group():
        """Meet the other ranks, and return this rank's device."""
        timeout = timedelta(minutes=10)  # How long a rank waits for the others before it raises.
        if "WORLD_SIZE" in os.environ:
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        else:  # Started with plain python: a job of one rank.
            store, rank, size = dist.HashStore(), 0, 1
        # torchrun keeps its store across restarts. A new prefix hides the dead ranks' addresses.
        board = dist.PrefixStore(f"start {store.add('starts', 0)}", store)
        store.delete_key("exception_dump")  # A dead attempt's alarm, on which NCCL would end this one.
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        board.set(f"gpu {rank}", str(gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        device, backend = torch.device("cpu"), "gloo"
        if b"False" not in board.multi_get([f"gpu {peer}" for peer in range(size)]):  # Waits for all.
            device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus), "nccl"
            torch.cuda.set_device(device)
        place = {"rank": rank, "world_size": size, "device_id": device if backend == "nccl" else None}
        dist.init_process_group(backend, store=board, timeout=timeout, **place)
        store.add("starts", 1)  # Every rank has read the old number by now.
        print(f"Rank {rank} of {size} on {os.uname().nodename}: {device}, {backend}\n", end="")
        return device


    @torch.no_grad()
    def evaluate(model, test_set, batch_size, device):
        """Count the right answers, and all answers. Every rank calls it, with the bare model."""
        model.eval()  # If you train on afterwards, call model.train() first.
        for buffer in model.buffers():  # BatchNorm's statistics differ by rank. Rank 0's are saved.
            dist.broadcast(buffer, src=0)
        # No DistributedSampler here: it repeats samples to make the shares equal.
        mine = range(dist.get_rank(), len(test_set), dist.get_world_size())
        right = total = 0
        for inputs, labels in DataLoader(test_set, batch_size, sampler=mine):
            right += (model(inputs.to(device)).argmax(dim=1).cpu() == labels).sum().item()
            total += labels.numel()
        return sum_over_ranks([right, total], device)


    def epoch_batches(train_set, epoch, args):
        sampler = DistributedSampler(train_set, seed=args.seed, drop_last=True)
        sampler.set_epoch(epoch)  # Or every epoch has the same order.
        # Workers draw their seeds from this generator, so a replayed epoch gives the same batches.
        seed = (args.seed + epoch) * dist.get_world_size() + dist.get_rank()
        options = {"generator": torch.Generator().manual_seed(seed), "num_workers": args.workers}
        # Full batches only: BatchNorm can fail on a last batch of one.
        options.update(batch_size=args.batch_size, drop_last=True, worker_init_fn=shield_worker)
        return iter(DataLoader(train_set, sampler=sampler, **options))


    def train(args, device):
        rank, size = dist.get_rank(), dist.get_world_size()
        stop_signals = []  # A handler only takes note: a rank that left alone would strand the rest.
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _frame: stop_signals.append(number))
        torch.manual_seed(args.seed)  # The same on every rank, so that random_split is too.
        random.seed(args.seed)
        train_set, test_set = build_data()
        model = build_model().to(device)
        ddp_model = DistributedDataParallel(model)
        torch.manual_seed(args.seed + 1 + rank)  # From here on, each rank has noise of its own.
        random.seed(args.seed + 1 + rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)

        path = args.out / "snapshot.pt"
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        settings = {"global batch": args.batch_size * size, "lr": args.lr, "seed": args.seed}
        settings.update(samples=len(train_set), format=1)
        (first_epoch, step, loss_sum), generators = load_snapshot(path, parts, settings)

        for epoch in range(first_epoch, args.epochs):
            batches = epoch_batches(train_set, epoch, args)
            for _ in range(step):  # On resuming, pass over the batches that are done.
                next(batches)
            if epoch == first_epoch and rank < len(generators):  # Only now: a replay may draw.
                restore_generators(*generators[rank], device)
            for inputs, labels in batches:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(ddp_model(inputs.to(device)), labels.to(device))
                loss.backward()  # DDP averages the gradients in here.
                optimizer.step()
                mean_loss, stop = sum_over_ranks([loss.item() / size, len(stop_signals)], device)
                step, loss_sum = step + 1, loss_sum + mean_loss
                if stop or step % args.save_every == 0:
                    save_snapshot(path, parts, settings, (epoch, step, loss_sum), device)
                if stop:
                    return False
            if step == 0:
                raise SystemExit("The samples do not fill one step. Lower --batch-size.")
            if rank == 0:
                print(f"Epoch {epoch} | Steps: {step} | Loss: {loss_sum / step:.4f}")
            scheduler.step()
            step, loss_sum = 0, 0.0
            save_snapshot(path, parts, settings, (epoch + 1, step, loss_sum), device)

        if rank == 0:
            save_atomically(model.cpu().state_dict(), args.out / "model.pt")
        right, total = evaluate(model.to(device), test_set, args.batch_size, device)
        if rank == 0:
            print(f"Test accuracy: {right / total:.4f} ({right:.0f}/{total:.0f})")
        return True


    def save_snapshot(path, parts, settings, progress, device):
        cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        generators = from_all_ranks((random.getstate(), torch.get_rng_state(), cuda))
        if dist.get_rank() == 0:
            snapshot = {name: part.state_dict() for name, part in parts.items()}
            snapshot.update(settings=settings, progress=progress, generators=generators)
            save_atomically(snapshot, path)
        dist.barrier()  # Nobody exits before the file is whole.


    def restore_generators(python, cpu, cuda, device):
        random.setstate(python)
        torch.set_rng_state(cpu)
        if cuda is not None and device.type == "cuda":
            torch.cuda.set_rng_state(cuda, device)


    def load_snapshot(path, parts, settings):
        """Restore `parts`. Returns (epoch, step, sum of its losses), and each rank's generators."""
        snapshot = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
        # Nodes may not share a disk, so all ranks take the newest snapshot that any of them sees.
        places = from_all_ranks(snapshot.get("progress", ()))
        newest, parcel = max(places), [snapshot]
        dist.broadcast_object_list(parcel, src=places.index(newest))
        if not (snapshot := parcel[0]):
            return (0, 0, 0.0), []
        if (saved := snapshot.get("settings")) != settings:
            raise SystemExit(f"{path} is for {saved}, not {settings}. Match it, or change --out.")
        for name, part in parts.items():
            part.load_state_dict(snapshot[name])
        if dist.get_rank() == 0:
            print(f"Resuming from {path} at epoch {newest[0]}, step {newest[1]}, with its optimizer")
        return newest, snapshot["generators"]


    def save_atomically(contents, path):
        with open(f"{path}.partial", "wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.partial", path)  # A crash leaves the whole old file, or the whole new one.


    def shield_worker(_worker_id):
        os.setpgrp()  # torchrun signals a rank's whole process group, which would kill its workers.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm sends this one to every process.


    def sum_over_ranks(numbers, device):
        totals = torch.tensor(numbers, dtype=torch.float64, device=device)
        dist.all_reduce(totals)
        return totals.tolist()


    def from_all_ranks(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values


    @record  # torchrun's last words then show the traceback of the rank that failed first.
    def main(argv=None):
        args = parse_args(argv)
        args.out.mkdir(parents=True, exist_ok=True)  # Now, so that a bad path costs no training.
        finished = train(args, join_group())
        dist.destroy_process_group()  # After train() has let go of DDP, or gloo can hang at exit.
        if not finished:  # Exit with an error, or a cluster would think that the job is done.
            raise SystemExit("Stopped by a signal, and saved. Run the same command to carry on.")


    if __name__ == "__main__":
        main()
