#!/bin/sh
# sbatch examples/slurm.sh CONFIG.yaml RUN_DIR [key=value ...]
# Submit it where `realsys` is on PATH. All nodes must share RUN_DIR. docs/clusters.md has the rest.
#SBATCH --nodes=2 --gpus-per-node=4 --exclusive --mem=0
# Five minutes before the time limit the run checkpoints and requeues the job, which resumes and adds to the same log.
#SBATCH --signal=B:USR1@300 --requeue --open-mode=append
set -eu
config=${1:?give CONFIG.yaml and RUN_DIR} run_dir=${2:?give RUN_DIR after CONFIG.yaml}
shift 2

# Defaults for a config that doesn't have these keys. RANKS, SERVERS and INTERFACE replace the config's too.
grep -Eq '^[^#]*(model_worker|generation_server)"?:' "$config" || : "${RANKS:=4}" "${SERVERS:=4}"
grep -Eq '^[^#]*interface"?:' "$config" || : "${INTERFACE:=auto}"

# With `exec`, Slurm's signal reaches realsys, and the job's exit code is the run's.
exec realsys train "$config" run_dir="$run_dir" launcher=slurm ${INTERFACE:+"network.interface=$INTERFACE"} \
    ${RANKS:+"workers.model_worker.count=$RANKS"} ${SERVERS:+"workers.generation_server.count=$SERVERS"} "$@"
