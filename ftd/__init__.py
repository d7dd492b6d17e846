"""A supervisor for fault-tolerant PyTorch training."""
