# shellcheck shell=bash disable=SC2154
# Sourced after tests/lib.sh by what runs stock programs on the drop-in.

# stage FOLDER: installs the command and the drop-in that Cargo left in FOLDER where any user can run them.
stage() {
  chmod 755 "$scratch"
  install -D "$1/adverb" "$scratch/bin/adverb"
  install -D "$1/libadverb_preload.so" "$scratch/lib/libadverb_preload.so"
  install -d -m 1777 "$scratch/home"
}

# Stages an optimised build, or the one in $DROPIN_BUILD.
stage_release() {
  [[ -n ${DROPIN_BUILD-} ]] || cargo build --quiet --locked --release
  stage "${DROPIN_BUILD:-${CARGO_TARGET_DIR:-target}/release}"
}

# Stages the dev profile's build, and what the suites need beside it.
stage_for_tests() {
  build_workspace
  stage "$built"
  install tests/dropin/rdma-core-tests "$scratch/bin"
  cc -O1 -Wall -Wextra -Werror -shared -fPIC tests/dropin/quick-clock.c -o "$scratch/lib/quick-clock.so"
  cc -O1 -Wall -Wextra -Werror tests/dropin/windows.c -libverbs -o "$scratch/bin/windows"
}

# as_nobody NAMESPACE COMMAND...: runs it without root and with no setting of ours, for at most two minutes.
as_nobody() {
  ip netns exec "$1" setpriv --reuid nobody --regid nogroup --clear-groups \
    env -i -C "$scratch/home" PATH="$scratch/bin:/usr/bin:/bin" HOME="$scratch/home" timeout -k 5 120 "${@:2}"
}

# on PLACE COMMAND...: runs it on the drop-in in that namespace, or on Soft-RoCE if PLACE is "guest".
# Counters go to $counters, and $also_preload is loaded too, if they are set.
on() {
  if [[ $1 == guest ]]; then
    in_guest env LD_PRELOAD="${also_preload-}" "${@:2}"
  else
    as_nobody "$1" env LD_PRELOAD="${also_preload-}" \
      adverb run -v ${DROPIN_DEVICE:+-d "$DROPIN_DEVICE"} ${counters:+--counters "$counters"} -- "${@:2}"
  fi
}

# await_listener PLACE PORT PID: returns once a TCP socket or the connection manager listens there, or PID has ended.
await_listener() {
  if [[ $1 == guest ]]; then
    # shellcheck disable=SC2016
    GUEST_SECONDS=120 in_guest sh -c \
      'until { ss -Hltn; rdma resource show cm_id; } | grep LISTEN | grep -qw "$0"; do sleep 0.2; done' "$2"
    return
  fi
  until [[ $(ss -N "$1" -Hlnxt) =~ (:|/0x.../)$2\  ]]; do
    kill -0 "$3" 2>/dev/null || return
    sleep 0.05
  done
}

# converse SERVER_PLACE CLIENT_PLACE PORT SERVER_COMMAND CLIENT_COMMAND: both must succeed. The commands are split at
# spaces. It prints the client's output, and the server's too after a failure.
converse() {
  local log=$scratch/server.$3 status=0 server
  # shellcheck disable=SC2086
  on "$1" $4 >"$log" 2>&1 &
  server=$!
  # shellcheck disable=SC2086
  await_listener "$1" "$3" "$server" && on "$2" $5 2>&1 || status=$?
  if ((status == 0)); then wait "$server" || status=$?; fi
  ((status == 0)) || sed 's/^/server: /' "$log"
  return "$status"
}

# total COUNTER FILE: its sum over the processes in a file of counters.
total() {
  tr ' ' '\n' <"$2" | awk -F= -v name="$1" '$1 == name { sum += $2 } END { printf "%.0f\n", sum }'
}

# check NAME COMMAND...: runs one case, with a $port and a $counters file of its own. Its output shows if it fails.
# $DROPIN_JOBS cases run at once. $DROPIN_CASES is a regular expression that picks cases by name, and $DROPIN_DEVICE
# names a device other than the default.
port=20000 running=()
check() {
  [[ $1 =~ ${DROPIN_CASES:-.} ]] || return 0
  local counters=$scratch/home/counters.$((++port)) log=$scratch/log.$port
  while ((${#running[@]} >= ${DROPIN_JOBS:-3})); do
    wait -n -p ended "${running[@]}" 2>/dev/null || true
    unset "running[${ended:-${running[*]:0:1}}]"
  done
  {
    local started=$SECONDS
    # A case is a process of its own, so that its first failed command ends it.
    (set -e && "${@:2}") >"$log" 2>&1 &
    if wait $!; then
      echo "ok      $1 ($((SECONDS - started)) s)"
    else
      echo "$1" >>"$scratch/failed"
      printf 'FAILED  %s\n%s\n' "$1" "$(tail -n 60 "$log")"
    fi
  } &
  running[$!]=$!
}

# Waits for the cases that are running.
settle() {
  ((${#running[@]} == 0)) || wait "${running[@]}" 2>/dev/null || true
  running=()
}

conclude() {
  settle
  [[ ! -s $scratch/failed ]] || fail "$(paste -sd, "$scratch/failed")"
}

# perftest SERVER_PLACE CLIENT_PLACE SERVER_ADDRESS PROGRAM [OPTION...]: it must print a result, with our packets counted.
perftest() {
  local command="${*:4} -F -p $port" also_preload=
  [[ -n ${DROPIN_FULL-} ]] || also_preload=$scratch/lib/quick-clock.so
  converse "$1" "$2" "$port" "$command" "$command $3" | tee "$scratch/result.$port"
  grep -Eq '^ *[0-9]+ +[1-9][0-9]* ' "$scratch/result.$port"
  (($(total packets_sent "$counters") + $(total packets_received "$counters") > 0))
}

# rping_pair SERVER_PLACE CLIENT_PLACE SERVER_ADDRESS [OPTION...]
rping_pair() {
  local command="rping -V -v -C 3 -S 5000 -p $port ${*:4}"
  converse "$1" "$2" "$port" "$command -s -a $3" "$command -c -a $3" | cut -c-100 | tee "$scratch/result.$port"
  [[ $(grep -c '^ping data: rdma-ping-' "$scratch/result.$port") == 3 ]]
}

# mckey_pair RECEIVER_PLACE SENDER_PLACE RECEIVER_ADDRESS [GROUP]: the sender is the other of the hosts 1 and 2.
# It exits without waiting, and Soft-RoCE then drops what is left. So it sends far more than is awaited, and again if need be.
mckey_pair() {
  local group=${4:-239.1.3.1} log=$scratch/result.$port
  on "$1" stdbuf -oL mckey -m "$group" -b "$3" -C 5 >"$log" &
  until grep -qs receiving "$log"; do kill -0 $! && sleep 0.1 || return; done
  for _ in 1 2 3 4; do
    on "$2" mckey -m "$group" -b "${3%?}$((3 - ${3: -1}))" -C 1000 -s
    sleep 0.5
    if grep -q 'data transfers complete' "$log"; then break; fi
  done
  wait $!
  grep -q 'data transfers complete' "$log"
}

# windows_pair SERVER_PLACE CLIENT_PLACE SERVER_ADDRESS
windows_pair() {
  converse "$1" "$2" "$port" "$scratch/bin/windows $port" "$scratch/bin/windows $port $3"
}

# Prints the options that PROGRAM allows, of those that the drop-in promises, one set a line.
perftest_options() {
  local few="-n 20"
  [[ $1 != *_bw ]] || printf '%s\n' "$few -b" "$few -q 4"
  [[ $1 == ib_atomic_* ]] || echo "-n 5 -a"
  [[ $1 == ib_write_* ]] || echo "$few -e"
  [[ $1 != ib_send_* ]] || echo "$few --use-srq"
  [[ $1 != ib_send_lat ]] || printf '%s\n' "$few -c UD" "$few -c UC"
  [[ $1 != ib_write_bw ]] || echo "$few -c UC"
  # One lost datagram would stall a counted run.
  [[ $1 != ib_send_bw ]] || echo "-D 2 -f 0 -c UD"
  printf '%s\n' "$few" "$few -R"
}

# tally WHOSE FILE: counts the verdicts of rdma-core's tests.
tally() {
  awk -v whose="$1" '{ count[$2]++ } END {
    printf "rdma-core tests on %s: %d passed, %d skipped, %d failed\n", whose, count["ok"], count["skipped"],
      NR - count["ok"] - count["skipped"]
  }' "$2"
}

# prints PATTERN COMMAND...: it succeeds, and a line of its output matches.
prints() {
  "${@:2}" 2>&1 | tee "$scratch/result.$port"
  grep -Eq -- "$1" "$scratch/result.$port"
}

# exports LIBRARY...: each of their public functions must be ours, but for rsockets and what touches no object.
exports() {
  local theirs='^r[a-ce-z]|^ibv_(copy_|register_driver$|do(nt)?fork_range$)'
  symbols() { nm -D --defined-only "$@" | awk '$2 == "T" && $3 !~ /PRIVATE/ { sub(/@.*/, "", $3); print $3 }' | sort -u; }
  symbols "$@" >"$scratch/theirs"
  grep -qx ibv_open_device "$scratch/theirs"
  symbols "$scratch/lib/libadverb_preload.so" | comm -13 - "$scratch/theirs" | awk -v theirs="$theirs" \
    '$0 !~ theirs { print "not exported:", $0; missing = 1 } END { exit missing }'
}

# ucx COMMAND TEST SIZE: runs that ucx_perftest between $left and $right. The data must have gone through us.
ucx() {
  prints '^Final: +20 ' converse "$left" "$right" "$port" "$1 -p $port" "$1 -p $port 192.0.2.1 -t $2 -s $3 -n 20 -w 2"
  (($(total bytes_received "$counters") >= 20 * $3))
}
