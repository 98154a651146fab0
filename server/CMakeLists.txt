# The rules. Tests drive these without a socket.
add_library(bufsrv_store STATIC
  allocator.cc byte_streams.cc catalog.cc channel.cc channels.cc counter.cc holds.cc pages.cc
  pool.cc store.cc tickets.cc)
target_link_libraries(bufsrv_store PUBLIC bufsrv_kernels bufsrv_ring absl::btree absl::flat_hash_set)

add_executable(bufsrv
  main.cc admin.cc durable.cc file_commands.cc get_calls.cc health.cc keeper.cc keeper_link.cc
  listing.cc messages.cc runtime_folder.cc serve.cc service.cc serving.cc session_server.cc)
target_link_libraries(bufsrv PRIVATE
  bufsrv_client bufsrv_files bufsrv_keeper_proto
  bufsrv_store bufsrv_wire bufsrv_health_proto CLI11::CLI11 nlohmann_json::nlohmann_json
  spdlog::spdlog gRPC::grpc++_reflection)
