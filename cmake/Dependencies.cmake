# STOKER_TORCH_DIR is a folder with torch's include/ and lib/: a libtorch, or by default Python's.
if(NOT STOKER_TORCH_DIR)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE STOKER_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
include("${CMAKE_CURRENT_LIST_DIR}/TorchTarget.cmake")

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang"
   AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS stoker_oldest_llvm)
  stoker_stop_for_lack_of("Clang ${stoker_oldest_llvm} or later, not ${CMAKE_CXX_COMPILER_VERSION}")
endif()

# See Note [Which LLVM]. Its package accepts only a request for its very version, so none is made.
find_package(LLVM QUIET CONFIG HINTS ${stoker_llvm_folders})
if(NOT LLVM_FOUND OR LLVM_VERSION_MAJOR LESS stoker_oldest_llvm)
  unset(LLVM_DIR CACHE) # So that the next run looks again.
  stoker_stop_for_lack_of("the headers and libraries of LLVM ${stoker_oldest_llvm} or later")
endif()
message(STATUS "Found LLVM ${LLVM_PACKAGE_VERSION}: ${LLVM_DIR}")
find_path(stoker_xxhash_folder xxhash.h)
if(NOT stoker_xxhash_folder OR (LLVM_ENABLE_ZLIB AND NOT ZLIB_FOUND)
   OR (LLVM_ENABLE_ZSTD AND NOT zstd_FOUND))
  stoker_stop_for_lack_of("the headers of xxHash, zlib and zstd")
endif()

add_library(stoker_llvm INTERFACE IMPORTED)
target_include_directories(stoker_llvm INTERFACE ${LLVM_INCLUDE_DIRS})
if(STOKER_SHARED_LLVM)
  target_link_libraries(stoker_llvm INTERFACE LLVM)
else()
  llvm_map_components_to_libnames(llvm_libraries
    orcjit passes x86codegen x86asmparser aarch64codegen aarch64asmparser nvptxcodegen)
  target_link_libraries(stoker_llvm INTERFACE ${llvm_libraries})
endif()
