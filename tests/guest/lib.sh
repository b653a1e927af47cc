# shellcheck shell=bash disable=SC2154
# Sourced after tests/lib.sh by a suite that boots one guest and runs many commands in it.
#
#   new_namespace host
#   start_guest "$host"
#   in_guest rdma link add rxe0 type rxe netdev eth0
#   in_guest ibv_rc_pingpong -g 1 &
#
# The link is tap0 in the namespace (192.0.2.1, 2001:db8::1) and eth0 in the guest (192.0.2.2, 2001:db8::2).
# Commands travel on a second link, control0 (203.0.113.1) to eth1 (203.0.113.2), so a test may impair the first.
# $scratch is the same writable folder on both sides. The guest caches all other files, so build before starting it.

# start_guest NAMESPACE [MTU [QUEUES]]: returns once the guest takes commands. It ends with the suite.
start_guest() {
  local mtu=${2:-9000} queues=${3-} pid
  guest_namespace=$1
  need_root
  need_packages ibverbs-providers
  # A first build needs the package mirror, which the namespace cannot reach.
  tests/guest/build >/dev/null

  ip -n "$1" tuntap add tap0 mode tap ${queues:+multi_queue}
  ip -n "$1" tuntap add control0 mode tap
  ip -n "$1" -batch - <<SETUP
addr add 192.0.2.1/24 dev tap0
addr add 2001:db8::1/64 dev tap0 nodad
addr add 203.0.113.1/24 dev control0
link set tap0 mtu $mtu txqueuelen 10000 up
link set control0 up
SETUP

  mkdir "$scratch/guest"
  cat >"$scratch/guest/boot" <<BOOT
set -e
mkdir -p ${scratch@Q}
mount --bind /run/out ${scratch@Q}
ip -batch - <<SETUP
link set eth0 mtu $mtu up
link set eth1 mtu 1500 up
addr add 192.0.2.2/24 dev eth0
addr add 2001:db8::2/64 dev eth0 nodad
addr add 203.0.113.2/24 dev eth1
SETUP
# Each connection names a file to run, and carries its standard output back.
exec /bin/busybox nc -ll -p 514 -e /bin/busybox sh -c 'read -r job; exec /bin/bash "\$job"'
BOOT
  TMPDIR=$scratch/guest RDMA_VM_OUT=$scratch RDMA_VM_SECONDS=${RDMA_VM_SECONDS:-1200} ip netns exec "$1" \
    tests/guest/run --tap "tap0${queues:+:$queues}" --tap control0 "$scratch/guest/boot" >&2 &
  pid=$!
  # A plain `wait` in the suite must not wait for the guest.
  disown "$pid"
  until in_guest true 2>/dev/null; do
    kill -0 "$pid" 2>/dev/null || fail "the guest ended before it took a command"
    sleep 0.2
  done
}

# in_guest COMMAND [ARGUMENT...]: runs it as root from the repository's root and returns its status. Several may run
# at once. Standard input is empty, standard output streams, and standard error comes at the end.
# The command is killed after $GUEST_SECONDS (300), with status 124.
in_guest() {
  local job status=125
  job=$(mktemp "$scratch/guest/job.XXXXXX")
  echo "/usr/bin/timeout -k 5 ${GUEST_SECONDS:-300} ${*@Q} </dev/null 2>${job@Q}.errors; echo \$? >${job@Q}.status" >"$job"
  # shellcheck disable=SC2016
  ip netns exec "$guest_namespace" bash -c \
    'exec 3<>/dev/tcp/203.0.113.2/514 && echo "$0" >&3 && exec timeout "$1" cat <&3' \
    "$job" $((${GUEST_SECONDS:-300} + 30)) || true
  [[ ! -s $job.errors ]] || cat "$job.errors" >&2
  [[ ! -s $job.status ]] || status=$(<"$job.status")
  rm -f "$job" "$job".*
  return "$status"
}
