#!/bin/bash
# Runs a command beside a private one-node Slurm: bash tests/slurm.sh COMMAND...
# With --install in the place of a command, it only installs Slurm.
#
# It needs root. The cluster has a network namespace of its own, so nothing outside can reach it, and a
# process namespace of its own, so the kernel ends every daemon and job when this script ends in any way.
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin"

fail() {
    echo "tests/slurm.sh: $*" >&2
    exit 2
}

install_packages() (
    # Debian starts a daemon when it installs one, unless this file says no.
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap 'rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' >$policy
        chmod +x $policy
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -qq --no-install-recommends slurmctld slurmd slurm-client munge iproute2 >/dev/null
)

start_cluster() {
    local home=$1 host
    host=$(hostname -s)
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, getaddrinfo resolves no name.
    mkdir "$home/state" "$home/spool"
    (umask 077 && head -c 128 /dev/urandom >"$home/munge.key")
    munged --force --key-file="$home/munge.key" --socket="$home/munge.socket" --pid-file="$home/munge.pid" \
        --log-file="$home/munge.log" --seed-file="$home/munge.seed"
    export SLURM_CONF=$home/slurm.conf
    # The node claims more CPUs than it has, so that all the tests' jobs run at once.
    cat >"$SLURM_CONF" <<CONF
ClusterName=runner-tests
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=30
MaxArraySize=4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
NodeName=$host NodeAddr=127.0.0.1 CPUs=128 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 PreemptMode=OFF
PartitionName=spare Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
CONF
    slurmctld -c
    slurmd
    for _ in $(seq 120); do
        [ "$(sinfo --noheader --partition=main --format=%t 2>/dev/null)" = idle ] && return
        sleep 0.5
    done
    tail -n 20 "$home"/*.log >&2
    fail "the cluster did not come up"
}

if [ "${1-}" = --inside ]; then
    start_cluster "$2"
    shift 2
    "$@"
    exit
fi

[ $# -gt 0 ] || fail "give the command to run, such as: bash tests/slurm.sh python -m pytest -m slurm"
[ "$(id -u)" = 0 ] || fail "only root can start Slurm"
for program in slurmctld slurmd sbatch munged ip; do
    command -v $program >/dev/null || install_packages
done
[ "$1" != --install ] || exit 0
unset "${!SLURM_@}" "${!SBATCH_@}" # They would be those of another cluster.

home=$(mktemp -d /tmp/runner-slurm.XXXXXX) # Not under $TMPDIR: a socket's path must be short.
setpriv --pdeathsig KILL unshare --net --pid --mount-proc --kill-child bash "$0" --inside "$home" "$@" <&0 &
cluster=$!
trap 'kill -KILL $cluster 2>/dev/null || true; wait 2>/dev/null; rm -rf "$home"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP
wait $cluster
