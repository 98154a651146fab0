add_library(bufsrv_client STATIC
  buffer/array.cc session/autostart.cc buffer/buffer.cc buffer/bundle.cc channel/channel.cc client.cc runtime/fence.cc session/connection.cc buffer/load.cc
  runtime/process.cc buffer/progress.cc buffer/put.cc session/session.cc buffer/sharing.cc
  channel/endpoint.cc channel/lease.cc channel/mapped_ring.cc channel/own_board.cc
  channel/attachment.cc channel/reader.cc channel/writer.cc channel/open_endpoints.cc)
add_library(bufsrv::client ALIAS bufsrv_client)
target_include_directories(bufsrv_client PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_features(bufsrv_client PUBLIC cxx_std_20)
target_link_libraries(bufsrv_client
  PUBLIC bufsrv_base PRIVATE bufsrv_files bufsrv_kernels bufsrv_ring bufsrv_wire)
bufsrv_compile_together(bufsrv_client)
