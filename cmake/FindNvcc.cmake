# Finds nvcc and fits the build to it. It runs before project(), which already compiles with nvcc.
if(DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
  separate_arguments(nvcc NATIVE_COMMAND "$ENV{CUDACXX}")
else()
  # scripts/setup puts one in .tools only if the host's does not suit.
  find_program(CMAKE_CUDA_COMPILER nvcc
    HINTS "${CMAKE_CURRENT_SOURCE_DIR}/.tools/cuda" PATHS ENV CUDA_HOME /usr/local/cuda
    PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "nvcc was not found. Install the CUDA Toolkit, or run scripts/setup.")
  endif()
  set(nvcc "${CMAKE_CUDA_COMPILER}")
endif()

# Machine code for the main GPUs, and PTX that the driver compiles for any newer one.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 89-real 90)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known_gpus)
  if(known_gpus MATCHES sm_120)  # CUDA 12.8 and later
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()

# With _GNU_SOURCE, glibc 2.41 declares sinpi() and 2.42 rsqrt(), in ways that clash with the headers
# of CUDA 12 and of CUDA before 13.2. The kernels need nothing of GNU's.
string(APPEND CMAKE_CUDA_FLAGS_INIT " -U_GNU_SOURCE -D_DEFAULT_SOURCE")
