# shellcheck shell=bash
# The networks that tests run on, for the suites and for tests/support. Each namespace is given by its file.

run_in() {
  nsenter --net="$1" "${@:2}"
}

# give_addresses NAMESPACE INTERFACE MTU IPV4 IPV6: and brings it up.
give_addresses() {
  run_in "$1" ip addr add "$4/24" dev "$2"
  # IPv6 needs an MTU of 1280.
  (($3 < 1280)) || run_in "$1" ip addr add "$5/64" dev "$2" nodad
  run_in "$1" ip link set "$2" up
}

# lay_pair MTU A B: a veth pair named v0 at both ends, as 192.0.2.1 and .2, and 2001:db8::1 and ::2.
lay_pair() {
  run_in "$2" ip link add v0 mtu "$1" type veth peer name v0 mtu "$1" netns "$3"
  give_addresses "$2" v0 "$1" 192.0.2.1 2001:db8::1
  give_addresses "$3" v0 "$1" 192.0.2.2 2001:db8::2
}

# lay_routed MTU A B ROUTER: each host's interface is v0. A's has 192.0.2.1 and 2001:db8:1::1, and B's 198.51.100.1
# and 2001:db8:2::1. The router's are to_a and to_b.
lay_routed() {
  local namespace
  for namespace in "${@:2}"; do run_in "$namespace" tee /proc/sys/net/ipv6/conf/default/accept_dad <<<0 >/dev/null; done
  run_in "$4" tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding <<<1 >/dev/null
  attach_to_router "$1" "$2" "$4" to_a 192.0.2 2001:db8:1
  attach_to_router "$1" "$3" "$4" to_b 198.51.100 2001:db8:2
}

attach_to_router() {
  # With gso_max_segs 1 a batch is cut into packets before the router sees it.
  run_in "$2" ip link add v0 mtu "$1" gso_max_segs 1 type veth peer name "$4" mtu "$1" netns "$3"
  give_addresses "$3" "$4" "$1" "$5.254" "$6::fe"
  give_addresses "$2" v0 "$1" "$5.1" "$6::1"
  run_in "$2" ip route add default via "$5.254"
  (($1 < 1280)) || run_in "$2" ip route add default via "$6::fe"
}
