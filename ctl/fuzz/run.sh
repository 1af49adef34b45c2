#!/bin/sh
# Runs fuzz targets one at a time, and stops at the first finding.
# Usage: run.sh FOLDER SECONDS [TARGET...]. FOLDER keeps the build, the corpora and the findings.
set -eu
folder=$1
seconds=$2
shift 2
project=$(dirname "$0")
sanitizer=${SANITIZER:-none}
if [ "$sanitizer" != none ]; then
    # Sanitizers are not yet in stable Rust.
    export RUSTC_BOOTSTRAP=1
fi
targets=${*:-$(cargo fuzz list --fuzz-dir "$project")}
for target in $targets; do
    export SHUNT_FUZZ_CORPUS="$folder/corpus/$target"
    mkdir -p "$SHUNT_FUZZ_CORPUS" "$folder/findings"
    # The dev profile is optimised a little, and keeps its assertions.
    cargo fuzz run --fuzz-dir "$project" --target-dir "$folder/build" --dev --sanitizer "$sanitizer" \
        --features libfuzzer "$target" "$SHUNT_FUZZ_CORPUS" -- \
        -max_total_time="$seconds" -timeout=60 -print_final_stats=1 -artifact_prefix="$folder/findings/$target-"
done
