# Values and devices. The kernels link this alone.
add_library(bufsrv_base STATIC
  contents.cc device.cc dtype.cc gpu.cc gpu_memory.cc host_memory.cc layout.cc status.cc text.cc)
target_include_directories(bufsrv_base PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
target_link_libraries(bufsrv_base PUBLIC
  absl::flat_hash_map absl::int128 absl::statusor absl::str_format absl::synchronization absl::time
  CUDA::cudart_static Threads::Threads ${CMAKE_DL_LIBS})

# A channel's shared memory, and the steps that each party takes in it.
add_library(bufsrv_ring STATIC
  ring/consumer.cc ring/description.cc ring/producer.cc ring/upkeep.cc ring/word.cc)
target_link_libraries(bufsrv_ring PUBLIC bufsrv_base)

# What the daemon and its clients say to each other.
add_library(bufsrv_wire STATIC address.cc rpc.cc session_socket.cc wire.cc)
target_link_libraries(bufsrv_wire PUBLIC bufsrv_base bufsrv_proto)
