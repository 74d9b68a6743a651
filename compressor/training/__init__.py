"""The training loop, distillation losses and distributed training."""
