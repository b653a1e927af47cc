# shellcheck shell=bash
# Sourced after tests/lib.sh: two hosts with a router between them, which can drop, mark and delay single packets.
# Impairing a sender's own interface would only push back on it, or make its sends fail.

# new_routed_hosts A ROUTER B MTU: puts three new namespaces' names in these variables. Each host's interface is v0:
# A's has 192.0.2.1 and 2001:db8:1::1, B's 198.51.100.1 and 2001:db8:2::1. The router's are to_a and to_b.
new_routed_hosts() {
  local variable
  for variable in "$1" "$2" "$3"; do new_namespace "$variable"; done
  ip netns exec "${!2}" sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 \
    net.ipv6.conf.default.accept_dad=0
  attach_to_router "${!1}" "${!2}" to_a 192.0.2 2001:db8:1 "$4"
  attach_to_router "${!3}" "${!2}" to_b 198.51.100 2001:db8:2 "$4"
}

attach_to_router() {
  # With gso_max_segs 1 a batch is cut into packets before the router sees it.
  ip netns exec "$1" sysctl -qw net.ipv6.conf.default.accept_dad=0
  ip -n "$1" link add v0 mtu "$6" gso_max_segs 1 type veth peer name "$3" mtu "$6" netns "$2"
  ip -n "$2" -batch - <<SETUP
addr add $4.254/24 dev $3
addr add $5::fe/64 dev $3
link set $3 up
SETUP
  ip -n "$1" -batch - <<SETUP
addr add $4.1/24 dev v0
addr add $5::1/64 dev v0
link set v0 up
route add default via $4.254
route add default via $5::fe
SETUP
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
