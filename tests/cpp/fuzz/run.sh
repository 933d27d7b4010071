#!/bin/bash
# Usage: run.sh BUILD_FOLDER SECONDS [TARGET...]
#
# Fuzzes each target for SECONDS, and fails if any has a finding. The corpora, the logs and the
# inputs of findings stay in BUILD_FOLDER. To repeat a finding, pass its file to the program.
set -u
cd "$1" || exit
seconds=$2
program=tests/cpp/fuzz/headrace_fuzz
targets=${*:3}
[ -n "$targets" ] || targets=$($program) || exit
# The sanitizer does not see the memory of Arrow's own allocator.
export ARROW_DEFAULT_MEMORY_POOL=system UBSAN_OPTIONS=print_stacktrace=1

status=0
for target in $targets; do
  mkdir -p "corpus/$target" "findings/$target"
  fuzz=("$program" "corpus/$target" -timeout=20 -len_control=0 -artifact_prefix="findings/$target/")
  # The second run repeats the corpus on the portable instruction set.
  if "${fuzz[@]}" -max_total_time="$seconds" -print_funcs=0 2>"$target.log" &&
    HEADRACE_ISA=baseline "${fuzz[@]}" -runs=0 -verbosity=0 2>>"$target.log"; then
    awk -v name="$target" '$2 == "DONE" { print name ":", substr($1, 2), "runs,", $4, "edges" }' \
      "$target.log"
  else
    grep -v '^#[0-9]' "$target.log"
    echo "$target: FAILED. See $1/$target.log."
    status=1
  fi
done
exit $status
