#!/bin/bash
# Fuzzes under libFuzzer, ASan and UBSan, one target at a time. Needs clang and its runtime libraries.
#
#   tests/fuzz/run.sh [SECONDS_EACH [TARGET...]]
#
# The corpora, the logs and any input that fails are kept in build-fuzz/corpus. To replay one:
#   SHMBUF_FUZZ_TARGET=frame build-fuzz/tests/fuzz/fuzzer FILE
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-180}
targets=("${@:2}")
build="build-fuzz"
fuzzer=$build/tests/fuzz/fuzzer

if [ ! -e $build/build.ninja ]; then
	CC=${CC:-clang} meson setup $build -Dtests=true -Dcuda=disabled -Dbuildtype=debugoptimized \
		-Db_sanitize=address,undefined -Db_lundef=false \
		-Dc_args="-fsanitize=fuzzer-no-link -fno-sanitize-recover=all"
fi
ninja -C $build tests/fuzz/fuzzer
[ ${#targets[@]} -gt 0 ] || mapfile -t targets < <($fuzzer)

status=0
for target in "${targets[@]}"; do
	corpus=$build/corpus/$target
	mkdir -p "$corpus"
	SHMBUF_FUZZ_TARGET=$target SHMBUF_FUZZ_SEEDS=$corpus $fuzzer "$corpus" \
		-max_total_time="$seconds" -timeout=30 -artifact_prefix="$corpus-" \
		-print_final_stats=1 2>"$corpus.log" || status=1
	echo "$target: $(grep -E '^Done |is false|SUMMARY|Test unit written' "$corpus.log")"
done
exit $status
