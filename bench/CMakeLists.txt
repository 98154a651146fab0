add_executable(tuning tuning.cc)
target_link_libraries(tuning PRIVATE bufsrv_kernels)
