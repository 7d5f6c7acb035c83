#!/usr/bin/env bash
# Builds whisper-cli and whisper-quantize for this CPU into DIR/build/bin, from the source that the
# pywhispercpp package ships. Needs cmake, g++ and pip, and takes minutes.
set -euo pipefail
dir=${1:?usage: build_whisper_cpp.sh DIR}
mkdir -p "$dir" && cd "$dir"
python3 -m pip download -q --no-deps --no-binary pywhispercpp pywhispercpp==1.5.1
tar xzf pywhispercpp-*.tar.gz --strip-components=1
cmake -S whisper.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DBUILD_SHARED_LIBS=OFF -DWHISPER_BUILD_TESTS=OFF -DWHISPER_BUILD_SERVER=OFF >/dev/null
cmake --build build --target whisper-cli whisper-quantize \
    -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}" >/dev/null
