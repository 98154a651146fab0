add_executable(tuning tuning.cc)
target_link_libraries(tuning PRIVATE bufsrv_kernels)

add_executable(frames frames.cc frame_work.cu)
target_link_libraries(frames PRIVATE bufsrv::client bufsrv_kernels)
