# Each folder builds on those before it: runtime, session, buffer, channel.
add_library(bufsrv_client STATIC
  runtime/completion_queue.cc runtime/exit.cc runtime/fence.cc runtime/process.cc runtime/wait.cc
  runtime/watch.cc
  session/autostart.cc session/call.cc session/connection.cc session/mapping_cache.cc
  session/pulse.cc session/relayed_call.cc session/rpc_link.cc session/session.cc
  buffer/array.cc buffer/buffer.cc buffer/bundle.cc buffer/claim.cc buffer/counted_view.cc
  buffer/follower.cc buffer/hold.cc buffer/images.cc buffer/likeness.cc buffer/live_holds.cc
  buffer/load.cc buffer/pending_get.cc buffer/pinning.cc buffer/private_memory.cc buffer/progress.cc
  buffer/put.cc buffer/sharing.cc
  channel/attachment.cc channel/channel.cc channel/ending.cc channel/endpoint.cc channel/lease.cc
  channel/mapped_ring.cc channel/open_endpoints.cc channel/own_board.cc channel/reader.cc
  channel/readiness.cc channel/ready_flag.cc channel/sending.cc channel/vigil.cc channel/writer.cc
  binding.cc binding_steps.cc client.cc client_impl.cc)
add_library(bufsrv::client ALIAS bufsrv_client)
target_include_directories(bufsrv_client PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_features(bufsrv_client PUBLIC cxx_std_20)
target_link_libraries(bufsrv_client
  PUBLIC bufsrv_base PRIVATE bufsrv_files bufsrv_kernels bufsrv_ring bufsrv_wire)
bufsrv_compile_together(bufsrv_client)
