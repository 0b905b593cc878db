"""Options and paths that the tests of the command line share."""

SMALL = "--data.num_envs 2 --data.rollout_steps 16 --data.epochs 1 --trainer.accelerator cpu --total_steps 64"
CKPT = "runs/version_0/checkpoints/last.ckpt"
