#!/usr/bin/env bash
# Runs the kernel tests on a special build, made under build/.
#   address   with ASan and UBSan
#   thread    with TSan
#   wide      in the shape of AVX-512, in plain C++, for CPUs that lack it
#   clang     with Clang, which must give no warning; needs clang++
#   neon      cross-compiled and emulated; needs aarch64-linux-gnu-g++, qemu-aarch64 and micromamba
set -euo pipefail
cd "$(dirname "$0")/.."
kind=$1 bin=$PWD/.venv/bin work=$PWD/build/$1
options=(-G Ninja -DCMAKE_MAKE_PROGRAM="$bin/ninja" -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$bin/python"
  -Dnanobind_DIR="$("$bin/python" -m nanobind --cmake_dir)")
# -S keeps the environment's own headrace out of the way.
packages=$("$bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
python=("$bin/python" -S)
sets=$("$bin/python" -c "from headrace.backends.cpu import kernels; print(*kernels.supported_instruction_sets())")

case $kind in
address | thread)
  # The best, and AVX2 if that is AMX: a sanitiser cannot see what tiles load and store.
  sets=${sets%% *}
  [ "$sets" != amx ] || sets="amx avx2"
  [ "$kind" = address ] && checks=address,undefined runtime=libasan.so || checks=thread runtime=libtsan.so
  options+=(-DCMAKE_CXX_FLAGS="-fsanitize=$checks -fno-sanitize-recover=all -fno-inline" -DCMAKE_CXX_FLAGS_RELEASE=-O1)
  preload="$(c++ -print-file-name=$runtime) $(c++ -print-file-name=libstdc++.so)"
  python=(setarch -R env LD_PRELOAD="$preload" ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1
    OPENBLAS_NUM_THREADS=1 "${python[@]}")
  ;;
wide)
  options+=(-DCMAKE_CXX_FLAGS="-iquote $PWD/tests/backends/cpu/kernels/wide -Wno-psabi" -DCMAKE_CXX_FLAGS_RELEASE=-O1)
  sets=portable
  export HEADRACE_ISA=portable
  ;;
clang)
  options+=(-DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS=-Werror)
  ;;
neon)
  sets="neon portable"
  version=$("$bin/python" -c "import sysconfig; print(sysconfig.get_python_version())")
  packages=$work/packages
  [ -d "$work/python" ] || micromamba create -qy -p "$work/python" --platform linux-aarch64 -c conda-forge "python=$version"
  [ -d "$packages" ] || "$bin/pip" install -q --target "$packages" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy msgspec pytest
  options+=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
    -DPython_INCLUDE_DIR="$work/python/include/python$version" -DNB_SUFFIX=.so)
  python=(qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$work/python/bin/python$version")
  ;;
*) echo "usage: $0 address|thread|wide|clang|neon" >&2 && exit 2 ;;
esac

rm -rf "$work/site" && mkdir -p "$work/site" && cp -r src/headrace "$work/site"
find "$work/site" -name '*.so' -delete
# The portable kernels choose among the others, so they are always needed.
[[ $sets = *portable* ]] || cp "$packages"/headrace/backends/cpu/_kernels_portable.*so "$work/site/headrace/backends/cpu"
"$bin/cmake" -S . -B "$work/cmake" "${options[@]}" >/dev/null
# Also the instruction sets that this CPU cannot run.
[ "$kind" != clang ] || "$bin/cmake" --build "$work/cmake" -j 2 >"$work/log" || { cat "$work/log" && exit 1; }
for set in $sets; do
  "$bin/cmake" --build "$work/cmake" --target "_kernels_$set" -j 2 >"$work/log" || { cat "$work/log" && exit 1; }
  cp "$work/cmake/_kernels_$set".*so "$work/site/headrace/backends/cpu"
done
PYTHONPATH=$work/site:$packages PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "${python[@]}" -m pytest -q -s -c /dev/null \
  -p no:cacheprovider --rootdir . --confcutdir tests/backends/cpu tests/backends/cpu/kernels -k "${sets// / or }"
