add_library(bufsrv_client STATIC
  array.cc autostart.cc buffer.cc client.cc fence.cc link.cc process.cc session.cc)
add_library(bufsrv::client ALIAS bufsrv_client)
target_include_directories(bufsrv_client PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_features(bufsrv_client PUBLIC cxx_std_20)
target_link_libraries(bufsrv_client PUBLIC bufsrv_base PRIVATE bufsrv_kernels bufsrv_wire)
