"""What `ElasticLoader` is built from: the order of samples, and reading them ahead of training."""
