# Chooses the compiler, before `project`. `cmake -P cmake/Clang.cmake` prints the choice.
#
# Note [Which LLVM]
# Clang and LLVM are each the oldest that is installed, from 19 on, which is the version that the
# kernels are tuned on. scripts/system-packages completes the packages of that version.

set(stoker_oldest_llvm 19)
set(stoker_clang_names "")
set(stoker_llvm_folders "")
foreach(version RANGE ${stoker_oldest_llvm} 40)
  list(APPEND stoker_clang_names clang++-${version})
  list(APPEND stoker_llvm_folders /usr/lib/llvm-${version})
endforeach()

# CMake does not wrap a message that starts with a space.
function(stoker_stop_for_lack_of what)
  message(FATAL_ERROR " stoker needs ${what}: run scripts/system-packages in a clone of it, "
                      "or see docs/installing.md")
endfunction()

# Under pip, CC and CXX are only the compilers that built Python.
if(NOT CMAKE_CXX_COMPILER AND (SKBUILD OR NOT DEFINED ENV{CXX}))
  find_program(stoker_clang NAMES ${stoker_clang_names} clang++ NO_CACHE)
  if(NOT stoker_clang)
    stoker_stop_for_lack_of("Clang ${stoker_oldest_llvm} or later")
  endif()
  set(CMAKE_CXX_COMPILER "${stoker_clang}")
  # LLVM's CMake package compiles C, and the system may have no `cc`.
  if(NOT CMAKE_C_COMPILER)
    string(REGEX REPLACE "\\+\\+([-0-9]*)$" "\\1" CMAKE_C_COMPILER "${stoker_clang}")
  endif()
endif()

if(CMAKE_SCRIPT_MODE_FILE)
  if(NOT CMAKE_CXX_COMPILER)
    set(CMAKE_CXX_COMPILER "$ENV{CXX}")
  endif()
  execute_process(COMMAND "${CMAKE_COMMAND}" -E echo "${CMAKE_CXX_COMPILER}")
endif()
