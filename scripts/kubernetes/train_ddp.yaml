# Written by `ddp-tutorial job k8s-job`, format 1.
# Start:  kubectl apply -f THIS_FILE
# Remove: kubectl delete job,service,configmap -l ddp-job=train-ddp
# There is no volume, so what the script saves is lost with its pod.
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
          image: "pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime"
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=2
            - "--node-rank=$(JOB_COMPLETION_INDEX)"
            - --master-addr=train-ddp-0.train-ddp
            - --master-port=29500
            - "--"
            - /files/train_ddp.py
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
      volumes:
        - name: files
          configMap:
            name: train-ddp
        - name: shm
          # DataLoader workers and NCCL need more than the default 64 MB.
          emptyDir:
            medium: Memory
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
    """Train a classifier with DistributedDataParallel: NCCL if each rank has a GPU, else gloo.

    One GPU:    python train_ddp.py --epochs 5
    One node:   torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 train_ddp.py
    Two nodes:  on each, with N = 0 or 1, node 0's address as NODE_0, and the same data and flags:
        torchrun --nnodes=2 --nproc-per-node=2 --node-rank=N --master-addr=NODE_0 train_ddp.py

    Left out: resuming (see train_resumable.py), a schedule, mixed precision and loader workers.
    """

    import argparse
    import os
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
        parser.add_argument("--out", type=Path, default="runs/train_ddp")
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


    def train(args, device):
        rank, size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(args.seed)  # The same on every rank, so that random_split is too.
        train_set, test_set = build_data()
        model = build_model().to(device)
        ddp_model = DistributedDataParallel(model)
        torch.manual_seed(args.seed + 1 + rank)  # From here on, each rank has noise of its own.
        optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
        sampler = DistributedSampler(train_set, seed=args.seed, drop_last=True)  # With no padding.
        # Full batches only: BatchNorm can fail on a last batch of one.
        loader = DataLoader(train_set, args.batch_size, sampler=sampler, drop_last=True)
        if len(loader) == 0:
            raise SystemExit(f"{len(train_set)} samples do not fill one step. Lower --batch-size.")

        for epoch in range(args.epochs):
            sampler.set_epoch(epoch)  # Or every epoch has the same order.
            loss_sum = 0.0
            for inputs, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(ddp_model(inputs.to(device)), labels.to(device))
                loss.backward()  # DDP averages the gradients in here.
                optimizer.step()
                loss_sum += loss.item() / size
            (loss_sum,) = sum_over_ranks([loss_sum], device)
            if rank == 0:
                print(f"Epoch {epoch} | Steps: {len(loader)} | Loss: {loss_sum / len(loader):.4f}")

        if rank == 0:
            torch.save(model.cpu().state_dict(), args.out / "model.pt")  # So that it opens anywhere.
        right, total = evaluate(model.to(device), test_set, args.batch_size, device)
        if rank == 0:
            print(f"Test accuracy: {right / total:.4f} ({right:.0f}/{total:.0f})")


    def sum_over_ranks(numbers, device):
        totals = torch.tensor(numbers, dtype=torch.float64, device=device)
        dist.all_reduce(totals)
        return totals.tolist()


    @record  # torchrun's last words then show the traceback of the rank that failed first.
    def main(argv=None):
        args = parse_args(argv)
        args.out.mkdir(parents=True, exist_ok=True)  # Now, so that a bad path costs no training.
        train(args, join_group())
        dist.destroy_process_group()  # After train() has let go of DDP, or gloo can hang at exit.


    if __name__ == "__main__":
        main()
