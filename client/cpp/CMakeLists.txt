add_library(bufsrv_client STATIC
  array.cc autostart.cc buffer.cc bundle.cc channel.cc client.cc fence.cc link.cc load.cc
  process.cc progress.cc put.cc session.cc sharing.cc
  channel/endpoint.cc channel/lease.cc channel/mapped_ring.cc channel/own_board.cc
  channel/presence.cc channel/receiver.cc channel/sender.cc channel/warden.cc)
add_library(bufsrv::client ALIAS bufsrv_client)
target_include_directories(bufsrv_client PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_features(bufsrv_client PUBLIC cxx_std_20)
target_link_libraries(bufsrv_client
  PUBLIC bufsrv_base PRIVATE bufsrv_files bufsrv_kernels bufsrv_ring bufsrv_wire)
bufsrv_compile_together(bufsrv_client)
