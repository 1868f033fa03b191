# Written by `ddp-tutorial job trainjob`, format 1.
# Start:  kubectl apply -f THIS_FILE
# Remove: kubectl delete trainjob,configmap -l ddp-job=all-reduce
# There is no volume, so what the script saves is lost with its pod.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: all-reduce
  labels:
    ddp-job: all-reduce
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: "pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime"
    numNodes: 2
    numProcPerNode: 2
    # torchrun's other options come from PET_* variables.
    command:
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
      - "--"
      - /files/all_reduce.py
    env:
      - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
        value: "60"
      - name: OMP_NUM_THREADS
        value: "4"
      - name: NCCL_DEBUG
        value: WARN
      - name: NODE_NAME
        valueFrom:
          fieldRef:
            fieldPath: spec.nodeName
    resourcesPerNode:
      requests:
        cpu: "8"
        memory: "16Gi"
      limits:
        cpu: "8"
        memory: "16Gi"
        nvidia.com/gpu: "2"
  # Needs Kubeflow Trainer 2.3 or later.
  runtimePatches:
    - manager: example.org/ddp-tutorial
      trainingRuntimeSpec:
        template:
          spec:
            replicatedJobs:
              - name: node
                template:
                  spec:
                    template:
                      metadata:
                        # Istio's sidecar proxy breaks the ranks' connections.
                        labels:
                          sidecar.istio.io/inject: "false"
                      spec:
                        # The time in which to save. On Trainer 2.2, delete this line.
                        terminationGracePeriodSeconds: 60
                        containers:
                          - name: node
                            volumeMounts:
                              - name: files
                                mountPath: /files
                              - name: shm
                                mountPath: /dev/shm
                        volumes:
                          - name: files
                            configMap:
                              name: all-reduce
                          - name: shm
                            # DataLoader workers and NCCL need more than the default 64 MB.
                            emptyDir:
                              medium: Memory
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: all-reduce
  labels:
    ddp-job: all-reduce
# The script, which the pods see under /files.
data:
  all_reduce.py: |
    """A smoke test for a new cluster: start a process group, and run one all-reduce."""

    import os
    import socket

    import torch
    import torch.distributed as dist

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    print(f"Rank {dist.get_rank()} on {socket.gethostname()} counts {total.item():.0f} ranks\n", end="")
    dist.destroy_process_group()
