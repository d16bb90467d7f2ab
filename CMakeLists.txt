cmake_minimum_required(VERSION 3.22)

include(cmake/Clang.cmake)
project(stoker VERSION 0.1.0 LANGUAGES C CXX)

option(STOKER_BUILD_PYTHON "Build the Python extension" ON)
option(STOKER_BUILD_TESTS "Build the C++ tests" OFF)
option(STOKER_PRECOMPILE "Use precompiled headers, and compile each folder as one unit" OFF)
option(STOKER_SHARED_LLVM "Link LLVM's shared library: quicker links, for development only" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

if(STOKER_BUILD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
include(cmake/Dependencies.cmake)
include(cmake/Precompile.cmake)
include(cmake/SavedSizes.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
                    -fno-semantic-interposition)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # Clang 18 began to mangle some templates differently from the GCC that built torch.
  add_compile_options(-fclang-abi-compat=17)
  # A precompiled header from ccache must outlive an upgrade that only touches a system header.
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
  # Clang 19 reports what libstdc++ 12 itself uses in std::stable_sort.
  add_compile_options($<$<CONFIG:Release>:-Wno-deprecated-declarations>)
endif()

file(GLOB_RECURSE stoker_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER stoker_sources EXCLUDE REGEX "/src/python/")
add_library(stoker SHARED)
stoker_add_sources(stoker ${stoker_sources})
add_library(stoker::stoker ALIAS stoker)
target_include_directories(stoker PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
# The last keeps autograd's headers from declaring every op of ATen, a quarter of their length.
target_compile_definitions(stoker PRIVATE STOKER_IMPLEMENTATION STOKER_VERSION="${PROJECT_VERSION}"
                                          AT_PER_OPERATOR_HEADERS)
target_link_libraries(stoker PUBLIC stoker::torch PRIVATE stoker_llvm)
# Without --as-needed, Debian's LLVM would make the library depend on Z3. The build ID keys the disk
# cache, and covers LLVM's version through src/cpu/about.cpp.
target_link_options(stoker PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
                    LINKER:--build-id "$<$<CONFIG:Release>:LINKER:--as-needed,--gc-sections,--no-undefined>")

if(STOKER_BUILD_PYTHON)
  file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS src/python/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI)
  stoker_add_sources(_C ${python_sources})
  target_include_directories(_C PRIVATE src)
  target_compile_definitions(_C PRIVATE AT_PER_OPERATOR_HEADERS)
  target_link_libraries(_C PRIVATE stoker "${STOKER_TORCH_DIR}/lib/libtorch_python.so")
  set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden)
  # Read by python/stoker/_torch_version.py.
  file(WRITE "${PROJECT_BINARY_DIR}/torch_version.txt" "${stoker_torch_version}\n")
endif()

if(STOKER_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples/accelerator)
  # Its time goes to the kernels of ATen and of stoker, so optimising it would only slow the build.
  target_compile_options(accelerator PRIVATE -O0)
  add_subdirectory(tests/cpp)
  # Under `make sanitize`, everything is instrumented already.
  if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
    include(cmake/FuzzWithAsan.cmake)
  endif()
  add_executable(call_overhead EXCLUDE_FROM_ALL benchmarks/call_overhead.cpp)
  target_link_libraries(call_overhead PRIVATE stoker)
  add_executable(peak EXCLUDE_FROM_ALL benchmarks/peak.cpp)
  target_compile_options(peak PRIVATE -march=native -ffp-contract=fast)
endif()

include(cmake/Install.cmake)
