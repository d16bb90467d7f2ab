# Runs the fuzzer of C++ steps under the address sanitizer too. Building the whole library twice
# would take too long, so only the folders that handle the user's memory are compiled again. The
# other objects, the fuzzer's included, are those of the ordinary build.

set(instrumented_folders "(api|deferral)")

# The objects of a target whose sources were given to stoker_add_sources.
function(stoker_objects_of target result)
  if(STOKER_PRECOMPILE)
    get_target_property(objects ${target} SOURCES)
  else()
    set(objects $<TARGET_OBJECTS:${target}>)
  endif()
  set(${result} ${objects} PARENT_SCOPE)
endfunction()

set(instrumented_sources ${stoker_sources})
list(FILTER instrumented_sources INCLUDE REGEX "/src/${instrumented_folders}/")
stoker_objects_of(stoker plain_objects)
list(TRANSFORM plain_objects REPLACE ".+"
     "$<FILTER:\\0,EXCLUDE,[.]dir/.*src[/_]${instrumented_folders}[/_]>")

# The library tells its own code from the user's by the start of its file's name.
add_library(stoker_asan SHARED ${instrumented_sources} ${plain_objects})
# Clang refuses a precompiled header that was built without the sanitizer, so there is none. The
# commands are not exported, since scripts/tidy.py expects one for each file.
set_target_properties(stoker_asan PROPERTIES UNITY_BUILD ${STOKER_PRECOMPILE} UNITY_BUILD_MODE GROUP
                                             EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(stoker_asan PRIVATE include src)
target_compile_definitions(stoker_asan PRIVATE $<TARGET_PROPERTY:stoker,COMPILE_DEFINITIONS>)
target_compile_options(stoker_asan PRIVATE -fsanitize=address -O0 -g1)
# LLVM's shared library is quicker to link than its static ones.
target_link_libraries(stoker_asan PUBLIC stoker::torch PRIVATE LLVM)
target_link_options(stoker_asan PUBLIC -fsanitize=address
                    PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")

stoker_objects_of(fuzz_test fuzzer_objects)
add_executable(fuzz_asan_test ${fuzzer_objects})
set_target_properties(fuzz_asan_test PROPERTIES LINKER_LANGUAGE CXX
                      RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/cpp")
find_package(GTest REQUIRED)
target_link_libraries(fuzz_asan_test PRIVATE stoker_asan GTest::gtest_main GTest::gmock)
add_test(NAME fuzz_asan COMMAND fuzz_asan_test)
# On an abort, the fuzzer prints the program that was running.
set_tests_properties(fuzz_asan PROPERTIES TIMEOUT 900 ENVIRONMENT ASAN_OPTIONS=abort_on_error=1)
