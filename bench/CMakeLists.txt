foreach(program tuning resize_tuning)
  add_executable(${program} ${program}.cc)
  target_link_libraries(${program} PRIVATE bufsrv_kernels)
endforeach()

add_executable(frames frames.cc frame_work.cu)
target_link_libraries(frames PRIVATE bufsrv::client bufsrv_kernels)
