# shellcheck shell=bash
# Sourced after tests/lib.sh: two hosts with a router between them, which can drop, mark and delay single packets.
# Impairing a sender's own interface would only push back on it, or make its sends fail.

# new_routed_hosts A ROUTER B MTU: puts three new namespaces' names in these variables. See lay_routed.
new_routed_hosts() {
  local variable
  for variable in "$1" "$2" "$3"; do new_namespace "$variable"; done
  lay_routed "$4" "/run/netns/${!1}" "/run/netns/${!3}" "/run/netns/${!2}"
}

# impair ROUTER [RULE...]: replaces the nftables rules that forwarded packets meet. A rule may count with
# `counter name dropped`, `marked` or `cnps`.
impair() {
  ip netns exec "$1" nft -f - <<RULES
flush ruleset
table inet impair {
  counter dropped {}
  counter marked {}
  counter cnps {}
  chain passing {
    type filter hook forward priority 0
    $(printf '%s\n' "${@:2}")
  }
}
RULES
}

by_chance() {
  (($1 == 100)) || echo "numgen random mod 100 < $1"
}

# lose ROUTER PERCENT: drops that share of UDP packets at random, in each direction.
lose() {
  impair "$1" "meta l4proto udp $(by_chance "$2") counter name dropped drop"
}

# mark ROUTER PERCENT: marks that share of ECN-capable data as congested, and counts the CNPs (opcode 129).
mark() {
  # `ip6 ecn set ce` writes a single byte, which some kernels ignore.
  impair "$1" "meta l4proto udp @th,64,8 129 counter name cnps accept" \
    "meta l4proto udp ip ecn ect0 $(by_chance "$2") counter name marked ip ecn set ce" \
    "meta l4proto udp ip6 ecn ect0 $(by_chance "$2") counter name marked @nh,0,16 set @nh,0,16 | 0x30"
}

# counted ROUTER COUNTER: prints how many packets it has counted.
counted() {
  ip netns exec "$1" nft list counter inet impair "$2" | awk '$1 == "packets" {print $2}'
}

# narrow ROUTER RATE QUEUE: makes both of its interfaces a bottleneck, such as `1gbit 256kb`.
narrow() {
  local interface
  for interface in to_a to_b; do
    tc -n "$1" qdisc replace dev $interface root tbf rate "$2" burst 64kb limit "$3"
  done
}
