# shellcheck shell=bash
# Sourced by suites that try the manual's examples.

# code_blocks LANGUAGE PAGE STEM: writes the page's blocks in that language to STEM-1.LANGUAGE, STEM-2.LANGUAGE and so on.
code_blocks() {
  awk -v language="$1" -v stem="$3" '
    /^```/ { file = $0 == "```" language ? stem "-" ++count "." language : ""; next }
    file { print >file }
    END { exit !count }
  ' "$2" || fail "$2 has no $1 example"
}
