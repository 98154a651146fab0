# The rules. Tests drive these without a socket.
add_library(bufsrv_store STATIC
  allocator.cc byte_streams.cc catalog.cc channel.cc channels.cc counter.cc holds.cc pages.cc
  pool.cc quota.cc store.cc tickets.cc)
target_link_libraries(bufsrv_store PUBLIC bufsrv_kernels bufsrv_ring absl::btree absl::flat_hash_set)

# What reads the clients' messages.
add_library(bufsrv_handlers STATIC get_calls.cc messages.cc service.cc session_server.cc shortcuts.cc)
target_link_libraries(bufsrv_handlers PUBLIC bufsrv_store bufsrv_wire spdlog::spdlog)

add_executable(bufsrv
  door.cc durable.cc health.cc keeper.cc keeper_link.cc metrics.cc runtime_folder.cc serve.cc
  serving.cc
  cli/admin.cc cli/doctor.cc cli/file_commands.cc cli/listing.cc cli/main.cc cli/output.cc
  cli/serve_flags.cc cli/top.cc)
target_link_libraries(bufsrv PRIVATE
  bufsrv_client bufsrv_files bufsrv_handlers bufsrv_health_proto bufsrv_keeper_proto CLI11::CLI11
  gRPC::grpc++_reflection nlohmann_json::nlohmann_json prometheus-cpp::pull)
# Little time is spent in these sources, and they compile far sooner this way.
target_compile_options(bufsrv PRIVATE -O1)

bufsrv_compile_together(bufsrv bufsrv_handlers bufsrv_store)
