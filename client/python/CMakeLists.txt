find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to a Python package's folder, without importing it.
function(bufsrv_python_package variable module requirement)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(*find_spec('${module}').submodule_search_locations)"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${module} was not found. Run: pip install ${requirement}")
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

bufsrv_python_package(nanobind_folder nanobind nanobind)
bufsrv_python_package(dlpack_folder tvm_ffi apache-tvm-ffi)
find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)

nanobind_add_module(_core STABLE_ABI NB_DOMAIN bufsrv NB_SUPPRESS_WARNINGS NOMINSIZE
  src/arrays.cc src/batches.cc src/boundary.cc src/buffer_protocol.cc src/bundles.cc src/calls.cc
  src/channels.cc src/clients.cc src/cluster.cc src/dlpack.cc src/followers.cc src/hooks.cc
  src/images.cc src/jpegs.cc src/module.cc src/outline.cc src/pickle_graph.cc src/steps.cc
  src/tensors.cc src/twins.cc)
target_include_directories(_core SYSTEM PRIVATE "${dlpack_folder}/include")
target_link_libraries(_core PRIVATE bufsrv_client bufsrv_wire)
bufsrv_compile_together(_core)
# The process may hold other copies of the CUDA runtime and of Protobuf.
target_link_options(_core PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi
  PATTERN_FILE "${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt"
  PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)

install(TARGETS _core LIBRARY DESTINATION bufsrv COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS bufsrv RUNTIME DESTINATION bufsrv/bin COMPONENT python EXCLUDE_FROM_ALL)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi" DESTINATION bufsrv
  COMPONENT python EXCLUDE_FROM_ALL)
