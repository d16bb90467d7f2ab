# One layout serves a C++ prefix and the wheel, whose prefix is site-packages/stoker.
include(CMakePackageConfigHelpers)

set(package_dir lib/cmake/stoker)

# Python has loaded torch before it loads stoker, and a C++ program links torch itself.
set_target_properties(stoker PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
target_compile_features(stoker INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
set(is_recent_clang "$<AND:$<CXX_COMPILER_ID:Clang>,$<VERSION_GREATER:$<CXX_COMPILER_VERSION>,18>>")
target_compile_options(stoker INTERFACE
  "$<INSTALL_INTERFACE:$<${is_recent_clang}:-fclang-abi-compat=17>>")

install(TARGETS stoker EXPORT stoker COMPONENT cpp LIBRARY DESTINATION lib
        INCLUDES DESTINATION include)
install(FILES THIRD_PARTY.md DESTINATION share/doc/stoker COMPONENT cpp)
install(DIRECTORY include/stoker DESTINATION include COMPONENT cpp)
install(EXPORT stoker NAMESPACE stoker:: FILE stokerTargets.cmake DESTINATION ${package_dir}
        COMPONENT cpp)

if(NOT SKBUILD)
  set(stoker_torch_hint "\"${STOKER_TORCH_DIR}\"")
endif()
configure_file(cmake/stokerConfig.cmake.in stokerConfig.cmake @ONLY)
write_basic_package_version_file(stokerConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/TorchTarget.cmake "${PROJECT_BINARY_DIR}/stokerConfig.cmake"
              "${PROJECT_BINARY_DIR}/stokerConfigVersion.cmake"
        DESTINATION ${package_dir} COMPONENT cpp)

if(STOKER_BUILD_PYTHON)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
  install(TARGETS _C COMPONENT python LIBRARY DESTINATION .)
  install(FILES "${PROJECT_BINARY_DIR}/torch_version.txt" COMPONENT python DESTINATION .)
endif()
