#!/bin/sh
# sbatch examples/slurm.sh CONFIG.yaml RUN_DIR. RUN_DIR is an absolute path that all nodes share. See docs/clusters.md.
#SBATCH --nodes=2 --gpus-per-node=4 --exclusive --signal=B:TERM@180
set -u
config=$1 run_dir=$2 ranks=${RANKS:-4} servers=${SERVERS:-4}

mkdir -p "$run_dir"
export REALSYS_NAME_STORE="file://$run_dir/names" REALSYS_SECRET_FILE="$run_dir/secret"
(umask 077 && python -c 'import secrets; print(secrets.token_hex(32))' > "$REALSYS_SECRET_FILE")

realsys train "$config" run_dir="$run_dir" network.interface="${INTERFACE:-eth0}" \
    workers.model_worker="{count: $ranks, external: true}" \
    workers.generation_server="{count: $servers, external: true}" &
controller=$!

# A job step for each worker, started again whenever it ends.
keep() {
    while kill -0 $controller 2>/dev/null; do
        srun --exact --nodes=1 --ntasks=1 --gpus=1 --cpus-per-task="${CPUS:-4}" python -m realsys.run_worker \
            --worker-type "$1" --worker-name "$1/$2" --experiment-name train --trial-name "$(basename "$run_dir")" \
            --join-timeout 20
        sleep 2
    done
}
for index in $(seq 0 $((ranks - 1))); do keep model_worker "$index" & done
for index in $(seq 0 $((servers - 1))); do keep generation_server "$index" & done

trap 'kill $controller; wait $controller; exit' TERM  # near the time limit: checkpoint. The same job resumes
wait $controller
