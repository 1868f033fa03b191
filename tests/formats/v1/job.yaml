format: 1
name: every-key
image: team/train:1.0
nodes: 2
procs_per_node: 2
gpus_per_node: 2
cpu: 8
memory: 16G
port: 23456
env: {NCCL_DEBUG: WARN}
restarts: 3
volume: results:/mnt
node_selector: {pool: no}
tolerations: [nvidia.com/gpu]
partition: gpu
account: abc
time: 1:30:00
setup: [module load python]
requeue: yes
