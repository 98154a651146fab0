cmake_minimum_required(VERSION 3.25)

# Machine code for the main GPUs, and PTX that the driver compiles for any newer one.
set(BUFSRV_RELEASE_ARCHITECTURES "75-real;80-real;89-real;90;100-real;120-real")
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES ${BUFSRV_RELEASE_ARCHITECTURES})
endif()
include(cmake/FindNvcc.cmake)

project(bufsrv VERSION 0.1.0 LANGUAGES C CXX CUDA)

option(BUFSRV_TESTS "Build the C++ tests, benchmarks and examples" OFF)
option(BUFSRV_UNITY "Compile sources together: a quicker first build, slower rebuilds" ON)
option(BUFSRV_WERROR "Treat warnings as errors" OFF)
set(BUFSRV_SANITIZE "" CACHE STRING "Sanitizers for host code, as -fsanitize takes them")

include(cmake/OldCMake.cmake)
include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(kernels)
add_subdirectory(server)
add_subdirectory(client/cpp)
if(SKBUILD)  # pip is building the wheel
  add_subdirectory(client/python)
endif()
if(BUFSRV_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()
include(cmake/Install.cmake)
