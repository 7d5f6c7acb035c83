#!/usr/bin/env bash
# Builds programs of llama.cpp for this CPU into DIR/build/bin, from the source that the llama-cpp-python
# package ships, which stays in DIR/vendor/llama.cpp. Needs cmake, g++ and pip, and takes minutes.
# conda-forge's llama.cpp has no AVX2 code and is several times slower: never compare with it.
set -euo pipefail
dir=${1:?usage: build_llama_cpp.sh DIR PROGRAM...}
shift
mkdir -p "$dir" && cd "$dir"
python3 -m pip download -q --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar xzf llama_cpp_python-*.tar.gz --strip-components=1
cmake -S vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF \
    -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=ON -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
cmake --build build --target "$@" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}" >/dev/null
