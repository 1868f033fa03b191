"""`ddp-tutorial job`: one job description, rendered for Slurm, Kubernetes or Kubeflow."""
