#!/bin/bash
# Trains through time limits, preemptions and lost nodes. From a directory that all nodes share:
#
#     sbatch --nodes=2-4 --gpus-per-node=8 --exclusive examples/slurm.sbatch examples/ddp.py
#
#SBATCH --job-name=ftd
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

# Slurm sends this script SIGTERM only when it is ending the job itself.
trap 'ended_by_slurm=1' TERM

# A requeued job keeps its id, and so resumes.
id=${RUN_ID:-$SLURM_JOB_ID}
store=${STORE:-ftd-store}

# The srun options let the other nodes carry on when one has gone.
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
    ftd run --nnodes "${MIN_NODES:-1}:$SLURM_JOB_NUM_NODES" \
    --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-id "$id" --store "$store" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 "$@"
code=$?

# srun returns the highest code, so a launcher that was killed on the way hides the others' 75.
if [ "$code" -gt 128 ] && ftd history "$store/$id" | tail -n 1 | grep -q 'stopped by SIGUSR1'; then
    code=75
fi

if [ "$code" -eq 75 ] && [ -z "${ended_by_slurm:-}" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
