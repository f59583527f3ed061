"""A Flax SPMD trainer that runs the same on a laptop, under SLURM and on a pod."""
