# shellcheck shell=bash disable=SC2154
# Sourced by the interop suite, once its guest has Soft-RoCE. adverb calls a librdmacm program and is then called by
# it: a closed port, a refusal, private data, a message each way, a disconnection from either side, and a UD look-up.

cc -O1 -Wall -Wextra -Werror -o "$scratch/rdmacm" tests/dropin/rdmacm.c -lrdmacm -libverbs
for addresses in "udp 192.0.2.1 192.0.2.2" "xdp 2001:db8::1 2001:db8::2"; do
  read -r link ours theirs <<<"$addresses"
  in_guest "$scratch/rdmacm" "$theirs" "$ours" >"$scratch/rdmacm.log" &
  ip netns exec "$host" "$built/handshakes" "$link:$ours" "$theirs" || fail "$link:$ours did not get on with librdmacm"
  wait $! || fail "librdmacm did not get on with $link:$ours: $(tail -n 1 "$scratch/rdmacm.log")"
  echo "ok  $link:$ours connects to librdmacm, and librdmacm to it"
done
