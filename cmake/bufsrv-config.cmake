# Gives the targets bufsrv::shared and bufsrv::client. The second is static, so it needs its own
# dependencies; find_package(bufsrv COMPONENTS shared) leaves it out.
include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)
include("${CMAKE_CURRENT_LIST_DIR}/bufsrv-shared.cmake")
if(bufsrv_FIND_COMPONENTS STREQUAL "shared")
  return()
endif()

include("${CMAKE_CURRENT_LIST_DIR}/OldCMake.cmake")
find_dependency(CUDAToolkit)
find_dependency(Threads)
find_package(Protobuf CONFIG QUIET)
if(NOT TARGET protobuf::libprotobuf)
  find_dependency(Protobuf)
endif()
include("${CMAKE_CURRENT_LIST_DIR}/bufsrv-targets.cmake")
