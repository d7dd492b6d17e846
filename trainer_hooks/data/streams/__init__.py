"""What `ElasticStream` is built from. Each part imports only those below it.

pipeline  plans steps with the other ranks, ahead of training
dealing   evens a step's samples out over the ranks, and has them collated
epoch     has the streams read, and keeps all ranks agreed on what they hold
team      the settings, workers, peers and voice that those three share
pool      runs a rank's tasks, in worker processes or in the trainer
reading   reads streams block by block, and finds its way back to a position
sources   opens a stream of a function, a `datasets` dataset or any other iterable
spool     carries large samples between a rank's workers
packing   samples, digests and states as bytes
order     which samples make up a step, and which rank takes which
internals every private name of `datasets` that is used
"""
