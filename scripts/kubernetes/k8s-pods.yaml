# Written by `ddp-tutorial job k8s-pods`, format 1.
# Start:  kubectl apply -f THIS_FILE
# Remove: kubectl delete pod,service,configmap -l ddp-job=all-reduce
# There is no volume, so what the script saves is lost with its pod.
apiVersion: v1
kind: Service
metadata:
  name: all-reduce
  labels:
    ddp-job: all-reduce
spec:
  # Headless: it only gives pods DNS names, such as all-reduce-0.all-reduce.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    ddp-job: all-reduce
---
apiVersion: v1
kind: Pod
metadata:
  name: all-reduce-0
  labels:
    ddp-job: all-reduce
spec:
  hostname: all-reduce-0
  subdomain: all-reduce
  restartPolicy: Never
  # The time between SIGTERM and SIGKILL, in which to save.
  terminationGracePeriodSeconds: 60
  containers:
    - name: pytorch
      image: "pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime"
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
        - "1"
        - python
        - "-u"
        - /files/all_reduce.py
      env:
        - name: RANK
          value: "0"
        - name: LOCAL_RANK
          value: "0"
        - name: WORLD_SIZE
          value: "4"
        - name: MASTER_ADDR
          value: all-reduce-0.all-reduce
        - name: MASTER_PORT
          value: "29500"
        - name: OMP_NUM_THREADS
          value: "4"
        - name: NCCL_DEBUG
          value: WARN
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
      resources:
        requests:
          cpu: "4"
          memory: "8Gi"
        limits:
          cpu: "4"
          memory: "8Gi"
          nvidia.com/gpu: "1"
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
kind: Pod
metadata:
  name: all-reduce-1
  labels:
    ddp-job: all-reduce
spec:
  hostname: all-reduce-1
  subdomain: all-reduce
  restartPolicy: Never
  # The time between SIGTERM and SIGKILL, in which to save.
  terminationGracePeriodSeconds: 60
  containers:
    - name: pytorch
      image: "pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime"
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
        - "1"
        - python
        - "-u"
        - /files/all_reduce.py
      env:
        - name: RANK
          value: "1"
        - name: LOCAL_RANK
          value: "0"
        - name: WORLD_SIZE
          value: "4"
        - name: MASTER_ADDR
          value: all-reduce-0.all-reduce
        - name: MASTER_PORT
          value: "29500"
        - name: OMP_NUM_THREADS
          value: "4"
        - name: NCCL_DEBUG
          value: WARN
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
      resources:
        requests:
          cpu: "4"
          memory: "8Gi"
        limits:
          cpu: "4"
          memory: "8Gi"
          nvidia.com/gpu: "1"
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
kind: Pod
metadata:
  name: all-reduce-2
  labels:
    ddp-job: all-reduce
spec:
  hostname: all-reduce-2
  subdomain: all-reduce
  restartPolicy: Never
  # The time between SIGTERM and SIGKILL, in which to save.
  terminationGracePeriodSeconds: 60
  containers:
    - name: pytorch
      image: "pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime"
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
        - "1"
        - python
        - "-u"
        - /files/all_reduce.py
      env:
        - name: RANK
          value: "2"
        - name: LOCAL_RANK
          value: "0"
        - name: WORLD_SIZE
          value: "4"
        - name: MASTER_ADDR
          value: all-reduce-0.all-reduce
        - name: MASTER_PORT
          value: "29500"
        - name: OMP_NUM_THREADS
          value: "4"
        - name: NCCL_DEBUG
          value: WARN
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
      resources:
        requests:
          cpu: "4"
          memory: "8Gi"
        limits:
          cpu: "4"
          memory: "8Gi"
          nvidia.com/gpu: "1"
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
kind: Pod
metadata:
  name: all-reduce-3
  labels:
    ddp-job: all-reduce
spec:
  hostname: all-reduce-3
  subdomain: all-reduce
  restartPolicy: Never
  # The time between SIGTERM and SIGKILL, in which to save.
  terminationGracePeriodSeconds: 60
  containers:
    - name: pytorch
      image: "pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime"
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
        - "1"
        - python
        - "-u"
        - /files/all_reduce.py
      env:
        - name: RANK
          value: "3"
        - name: LOCAL_RANK
          value: "0"
        - name: WORLD_SIZE
          value: "4"
        - name: MASTER_ADDR
          value: all-reduce-0.all-reduce
        - name: MASTER_PORT
          value: "29500"
        - name: OMP_NUM_THREADS
          value: "4"
        - name: NCCL_DEBUG
          value: WARN
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
      resources:
        requests:
          cpu: "4"
          memory: "8Gi"
        limits:
          cpu: "4"
          memory: "8Gi"
          nvidia.com/gpu: "1"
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
