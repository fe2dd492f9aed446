#!/usr/bin/env bash
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# sbatch examples/slurm_requeue.sh python train.py
#
# Five minutes before the time limit, Slurm sends SIGUSR1 to every task. A run made with
# signals=(signal.SIGTERM, signal.SIGUSR1) saves and exits with 128 + the signal, and the job is queued again.

srun "$@"
status=$?
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
