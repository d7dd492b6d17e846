"""What `ElasticLoader` and `ElasticStream` are built from: orders of samples, and their reading."""
