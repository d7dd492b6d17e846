"""The step loop of a job with `--in-place`, whose trainers park where others would exit.

process     what is done before the script makes its first process group
attempts    `run.attempt()`, and the barrier that commits a step
fitness     which changes of ranks this process can follow
supervisor  parking at a boundary, and going on from there in the next generation
"""
