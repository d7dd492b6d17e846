"""A job's ledger and checkpoints in a directory or on S3.

`base` defines the `Store` interface, which `directory` and `s3` implement and `opening` chooses
between. `ledger`, `checkpoints`, `catalog` and `export` work on any store.
"""
