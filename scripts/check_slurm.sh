#!/usr/bin/env bash
# Runs a sweep on a throwaway one-node Slurm, requeues its jobs in mid-run, and compares the result
# with a local sweep's. Needs root, and Debian's slurm-wlm, munge and iproute2. The cluster lives in
# a network namespace of its own, which has only a loopback, and in a temporary folder.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
if [ "${1:-}" != --inside ]; then
  install
  exec unshare --net "$root/scripts/check_slurm.sh" --inside
fi
ip link set lo up
# Slurm's name lookups fail unless some address other than 127.0.0.1 is configured.
ip address add 127.0.0.2/8 dev lo

work="$(mktemp -d)"
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$work"' EXIT
cd "$work"
chmod 755 .
mkdir state spool
host="$(hostname -s)"
export SLURM_CONF="$work/slurm.conf"
cat > slurm.conf <<EOF
ClusterName=check
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=$host NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
EOF
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$work/munge.socket" \
  --pid-file munge.pid --seed-file munge.seed 2> munge.log &
sleep 1
slurmctld -D 2> slurmctld.log &
slurmd -D 2> slurmd.log &

wait_for() {
  for _ in $(seq 1200); do
    eval "$1" && return
    sleep 0.2
  done
  echo "Gave up waiting for: $1" >&2
  tail ./*.log >&2
  exit 1
}
wait_for 'sinfo -h -o %t 2>/dev/null | grep -q idle'

sweep=("$venv/bin/early-late" sweep study.seeds=2 'study.values=[2]' gde.enabled=false epochs=24)
"${sweep[@]}" output_dir=local > /dev/null
"${sweep[@]}" output_dir=cluster hydra/launcher=submitit_slurm &
submitter=$!

wait_for '[ "$(grep -l "epoch  2/" cluster/runs/*/train.log 2>/dev/null | wc -l)" = 6 ]'
mapfile -t running < <(squeue -h -r -t running -o %i)
echo "Pre-empting ${running[0]}, and telling ${running[1]} that its time is up."
scontrol requeue "${running[0]}"
scancel --signal=USR2 "${running[1]}"
wait "$submitter"

[ "$(grep -l Resumed cluster/runs/*/train.log | wc -l)" = 6 ]
cmp local/results.csv cluster/results.csv
echo "Both jobs were requeued and resumed, and results.csv equals the local sweep's."

"${sweep[@]}" output_dir=cancelled hydra/launcher=submitit_slurm > cancelled.txt &
submitter=$!
wait_for '[ "$(squeue -h -r -t running | wc -l)" = 2 ] && ls cancelled/runs/*/train.log &> /dev/null'
scancel "$(squeue -h -r -t running -o %i | head -n 1)"
wait "$submitter" && exit 1
[ "$(grep -c ,finished, cancelled/results.csv)/$(grep -c ,failed, cancelled/results.csv)" = 3/3 ]
echo "A cancelled job was reported as failed, and the other one finished."

script=(study.seeds=2 'study.shares=[0.5]' 'study.references=[none]' threads=1
  -- "$venv/bin/python" "$root/scripts/benchmark_script.py")
"$venv/bin/early-late" sweep output_dir=script_local "${script[@]}" > /dev/null
"$venv/bin/early-late" sweep output_dir=script_cluster hydra/launcher=submitit_slurm "${script[@]}"
cmp script_local/results.csv script_cluster/results.csv
echo "A script's trials gave the same results through Slurm."
