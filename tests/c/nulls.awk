# Turns the functions in tests/abi/frozen.txt into a program that calls each with nothing but zeros and NULLs.
# None may crash, and one that takes a pointer and returns an errno must refuse.
BEGIN { print "#include \"check.h\"\nint main(void) {" }
/^function / {
  match($0, /adv_[a-z0-9_]+ \(/)
  call = substr($0, RSTART, RLENGTH)
  parameters = substr($0, RSTART + RLENGTH)
  count = parameters == "void)" ? 0 : split(parameters, unused, ",")
  for (i = 1; i <= count; i++) call = call (i > 1 ? ", 0" : "0")
  if (/^function int / && parameters ~ /\*/) print "REFUSED(" call "), EINVAL, \"NULL\");"
  else print call ");"
}
END { print "}" }
