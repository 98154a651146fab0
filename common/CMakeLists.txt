# Values and devices. The kernels link this alone.
add_library(bufsrv_base STATIC
  core/bundle_table.cc core/cast_rules.cc core/chunks.cc core/device.cc core/layout.cc
  memory/access_faults.cc memory/cgroup.cc memory/cuda_driver.cc memory/cuda_streams.cc
  memory/driver_library.cc memory/host_memory.cc memory/ipc_memory.cc memory/mapping_limit.cc
  memory/peers.cc memory/vmm_memory.cc
  util/fork.cc util/process_id.cc util/spawning.cc util/status.cc util/text.cc util/trace.cc
  util/warn.cc)
target_include_directories(bufsrv_base PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
target_include_directories(bufsrv_base SYSTEM PRIVATE "${BUFSRV_NVTX_FOLDER}")
target_link_libraries(bufsrv_base PUBLIC
  absl::flat_hash_map absl::int128 absl::statusor absl::str_format absl::synchronization absl::time
  CUDA::cudart_static Threads::Threads ${CMAKE_DL_LIBS})

# The shared memory of channels and served names, and the steps that each party takes in it.
add_library(bufsrv_ring STATIC
  ring/reader.cc ring/description.cc ring/service.cc ring/writer.cc ring/upkeep.cc ring/word.cc)
target_link_libraries(bufsrv_ring PUBLIC bufsrv_base)

# What the daemon and its clients say to each other.
add_library(bufsrv_wire STATIC
  wire/address.cc wire/envelope.cc wire/messages.cc wire/payload.cc
  wire/session_socket.cc wire/trust.cc)
target_link_libraries(bufsrv_wire PUBLIC bufsrv_base bufsrv_proto)

# The formats that load reads and `bufsrv get` writes.
add_library(bufsrv_files STATIC
  files/checkpoint.cc files/header.cc files/input_file.cc files/json.cc
  files/model_folder.cc files/npy.cc files/output_file.cc files/safetensors.cc)
target_link_libraries(bufsrv_files
  PUBLIC bufsrv_base PRIVATE "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")

bufsrv_compile_together(bufsrv_base bufsrv_files bufsrv_ring bufsrv_wire)
