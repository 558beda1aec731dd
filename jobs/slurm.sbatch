#!/bin/bash
# wvit under Slurm, on nodes with four GPUs. docs/clusters.md has the set-up.
#
#   WVIT_DATA=/path/to/data sbatch --account ACCOUNT --partition PARTITION jobs/slurm.sbatch table1 --preset gpu
#
# Set MODE=ddp to train each model on all GPUs together. A stopped job resumes when it is resubmitted.
#SBATCH --job-name=wvit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=6:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# shellcheck source=/dev/null
source "${VENV:-.venv}/bin/activate" || exit
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
tasks_per_node=$SLURM_NTASKS_PER_NODE

# srun does not inherit --cpus-per-task in every version of Slurm.
if [[ ${MODE:-farm} == ddp ]]; then
    first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 \
        --cpus-per-task=$((tasks_per_node * SLURM_CPUS_PER_TASK)) \
        python -m torch.distributed.run --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$tasks_per_node" \
        --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
        -m wvit reproduce "$@"
else
    # `srun --mpi=list` shows what the site offers: pmix suits Open MPI, and pmi2 suits MPICH.
    srun --mpi="${MPI:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 wvit reproduce "$@"
fi
