# Values and devices. The kernels link this alone.
add_library(bufsrv_base STATIC
  chunks.cc contents.cc device.cc dtype.cc gpu.cc gpu_memory.cc host_memory.cc layout.cc status.cc
  text.cc trace.cc vmm_memory.cc)
target_include_directories(bufsrv_base PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
target_include_directories(bufsrv_base SYSTEM PRIVATE "${BUFSRV_NVTX_FOLDER}")
target_link_libraries(bufsrv_base PUBLIC
  absl::flat_hash_map absl::int128 absl::statusor absl::str_format absl::synchronization absl::time
  CUDA::cudart_static Threads::Threads ${CMAKE_DL_LIBS})

# A channel's shared memory, and the steps that each party takes in it.
add_library(bufsrv_ring STATIC
  ring/consumer.cc ring/description.cc ring/producer.cc ring/upkeep.cc ring/word.cc)
target_link_libraries(bufsrv_ring PUBLIC bufsrv_base)

# What the daemon and its clients say to each other.
add_library(bufsrv_wire STATIC address.cc envelope.cc rpc.cc session_socket.cc trust.cc wire.cc)
target_link_libraries(bufsrv_wire PUBLIC bufsrv_base bufsrv_proto)

# The formats that load reads and `bufsrv get` writes.
add_library(bufsrv_files STATIC
  files/checkpoint.cc files/header.cc files/input_file.cc files/json.cc files/npy.cc
  files/output_file.cc files/safetensors.cc)
target_link_libraries(bufsrv_files
  PUBLIC bufsrv_base PRIVATE "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")

bufsrv_compile_together(bufsrv_base bufsrv_files bufsrv_ring bufsrv_wire)
