# shellcheck shell=bash disable=SC2154
# Sourced after tests/lib.sh by the AF_XDP suites.

# serve COMMAND...: starts a server, and returns once it says that it is ready. $server is its process.
serve() {
  local tries=0
  : >"$scratch/server.log"
  "$@" 2>>"$scratch/server.log" &
  server=$!
  until grep -q '^serving on\|^Listening on' "$scratch/server.log"; do
    if ((++tries > 3000)) || ! kill -0 "$server" 2>/dev/null; then
      fail "'$*' did not start: $(<"$scratch/server.log")"
    fi
    sleep 0.02
  done
}

# expect PATTERN... -- COMMAND...: the command succeeds, and its output and messages match each pattern.
expect() {
  local patterns=() pattern
  while [[ $1 != -- ]]; do
    patterns+=("$1")
    shift
  done
  shift
  "$@" >"$scratch/output" 2>&1 || fail "'$*': $(<"$scratch/output")"
  for pattern in "${patterns[@]}"; do
    grep -Eq "$pattern" "$scratch/output" || fail "'$*' did not say '$pattern': $(<"$scratch/output")"
  done
}
