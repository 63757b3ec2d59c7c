#!/bin/bash
# Runs a one-node SLURM cluster on loopback, in the foreground, until this script is interrupted or terminated.
# Usage: cluster.sh STATE_DIRECTORY [CONTROLLER_PORT NODE_PORT]
# Clients need SLURM_CONF=STATE_DIRECTORY/slurm.conf. Needs Debian's slurm-wlm and munge.
set -euo pipefail
export PATH=$PATH:/usr/sbin

state=$(realpath -m "${1:?Usage: cluster.sh STATE_DIRECTORY [CONTROLLER_PORT NODE_PORT]}")
mkdir -p "$state"/{controller,node}
(umask 077 && head -c 1024 /dev/urandom > "$state/munge.key")

export SLURM_CONF=$state/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=${2:-16817}
SlurmdPort=${3:-16818}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
# A requeued job waits until its credential expires, by default for 120 s.
AuthInfo=socket=$state/munge.socket,cred_expire=20
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
# The node advertises these resources, whatever the machine has.
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=65536
PartitionName=main Nodes=localhost Default=YES State=UP
CONF

stop_cluster() {
    scancel --me || true
    kill $(jobs -p)
    wait
}
trap stop_cluster EXIT

# --force: munged otherwise rejects a socket in a directory that other users cannot enter.
munged --foreground --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munge.pid" --seed-file="$state/munge.seed" &> "$state/munge.log" &
until [[ -S $state/munge.socket ]]; do
    kill -0 $!
    sleep 0.1
done
slurmctld -D &> "$state/controller.log" &
slurmd -D -N localhost &> "$state/node.log" &
wait -n
