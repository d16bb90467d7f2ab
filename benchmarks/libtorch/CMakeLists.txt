# A project of its own, built against an installed stoker:
#   cmake -S benchmarks/libtorch -B build-bench -DCMAKE_BUILD_TYPE=Release \
#         -DCMAKE_PREFIX_PATH=build/install
cmake_minimum_required(VERSION 3.22)
project(stoker_benchmark LANGUAGES CXX)

find_package(stoker REQUIRED)

add_executable(bench bench.cpp)
target_link_libraries(bench PRIVATE stoker::stoker)
