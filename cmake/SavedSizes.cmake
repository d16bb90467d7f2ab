# Lists the members of PyTorch's generated autograd nodes that hold symbolic integers, in their
# order, for src/compiled_autograd/saved_sizes.cpp. They differ between versions of torch.

set(nodes_header "${STOKER_TORCH_DIR}/include/torch/csrc/autograd/generated/Functions.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${nodes_header}")
file(READ "${nodes_header}" nodes_text)
string(REPLACE ";" "!" nodes_text "${nodes_text}")
set(node_pattern "\nstruct TORCH_API ([A-Za-z0-9_]+) : public")
set(member_pattern "\n  [^ \n]*(SymInt>*|TensorGeometry|TypeAndSize) ([A-Za-z0-9_]+)!")
string(REGEX MATCHALL "${node_pattern}|${member_pattern}" declarations "${nodes_text}")

set(saved_sizes "")
foreach(declaration IN LISTS declarations)
  if(declaration MATCHES "${node_pattern}")
    set(node "${CMAKE_MATCH_1}")
  elseif(declaration MATCHES "${member_pattern}")
    string(APPEND saved_sizes "row(&${node}::${CMAKE_MATCH_2}),\n")
  endif()
endforeach()
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/saved_sizes.inc" CONTENT "${saved_sizes}")
set_source_files_properties(src/compiled_autograd/saved_sizes.cpp
                            PROPERTIES INCLUDE_DIRECTORIES "${PROJECT_BINARY_DIR}/generated")
