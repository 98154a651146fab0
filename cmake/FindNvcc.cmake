# Finds nvcc before project() needs it, so that its absence gets a message with a way out.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc
    PATHS ENV CUDA_HOME /usr/local/cuda "${CMAKE_CURRENT_SOURCE_DIR}/.tools/cuda"
    PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "nvcc was not found. Install the CUDA Toolkit, or run scripts/setup.")
  endif()
endif()
