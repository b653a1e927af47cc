# shellcheck shell=bash
# Sourced first by every suite. It moves to the repository's root and gives a private folder, $scratch.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source tests/rig.sh
scratch=$(mktemp -d)
namespaces=()

clean_up() {
  local namespace
  jobs -p | xargs -r kill 2>/dev/null || true
  for namespace in "${namespaces[@]}"; do
    ip netns pids "$namespace" | xargs -r kill -KILL 2>/dev/null || true
    ip netns delete "$namespace"
  done
  rm -rf "$scratch"
}
trap clean_up EXIT

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Ends the suite as skipped. tests/run reports that, and under CI counts it as a failure.
skip() {
  echo "SKIPPED: $*" >&2
  exit 77
}

need_root() {
  ((EUID == 0)) || skip "it needs root"
}

# Installs those of the named Debian packages that are missing.
need_packages() {
  local package missing=() as_root=()
  command -v dpkg-query >/dev/null || {
    echo "This is not Debian or Ubuntu, so nothing is installed. The suite needs the equivalents of: $*" >&2
    return
  }
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo -n)
  "${as_root[@]}" true 2>/dev/null || skip "it needs root to run: apt-get install ${missing[*]}"
  echo "Installing ${missing[*]}" >&2
  # apt refuses to run twice at once, and the guest may be building meanwhile.
  flock /var/lib/apt "${as_root[@]}" apt-get update -qq
  flock /var/lib/apt "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Builds the workspace's programs and examples, and puts their folder in $built.
build_workspace() {
  cargo build --quiet --locked --workspace --bins --examples --lib
  # shellcheck disable=SC2034
  built=$(realpath "${CARGO_TARGET_DIR:-target}/debug")
}

# new_namespace VARIABLE: creates a network namespace that ends with the suite, and puts its name in VARIABLE.
new_namespace() {
  printf -v "$1" 'adverb-%s-%s' "$$" "${#namespaces[@]}"
  ip netns add "${!1}"
  namespaces+=("${!1}")
  ip -n "${!1}" link set lo up
}

# join_namespaces A B MTU: see lay_pair.
join_namespaces() {
  local host
  lay_pair "$3" "/run/netns/$1" "/run/netns/$2"
  # The kernel takes up to a second to report the carrier.
  for host in "$1" "$2"; do
    until [[ $(ip -n "$host" link show v0) == *"state UP"* ]]; do sleep 0.02; done
  done
}
