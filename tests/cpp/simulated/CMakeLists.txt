# A program that links this has loaded it as "libcuda.so.1" before the library looks for the driver.
# It has a folder of its own, and scripts/pack leaves such programs out, so that no other finds it.
add_library(simulated_gpu SHARED address_space.cc devices.cc memory.cc streams.cc)
target_include_directories(simulated_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(simulated_gpu PRIVATE -O1)
bufsrv_compile_together(simulated_gpu)
set_target_properties(simulated_gpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
foreach(call
    DeviceEnablePeerAccess DeviceGetAttribute EventCreateWithFlags EventQuery EventRecord
    EventSynchronize Free FreeAsync GetLastError HostGetDevicePointer HostRegister HostUnregister
    IpcCloseMemHandle IpcGetMemHandle IpcOpenMemHandle Malloc MallocAsync MallocFromPoolAsync
    MemGetInfo MemPoolCreate MemPoolDestroy MemPoolSetAttribute MemcpyAsync MemcpyPeerAsync
    MemsetAsync PointerGetAttributes StreamCreateWithFlags StreamDestroy StreamIsCapturing
    StreamQuery StreamSynchronize StreamWaitEvent)
  target_link_options(simulated_gpu INTERFACE "LINKER:--wrap=cuda${call}")
endforeach()

# The daemon and the extension on those GPUs, for tests/python/gpus.
if(NOT TARGET _core)
  return()
endif()
add_library(simulated_kernels OBJECT kernels.cc)
target_link_libraries(simulated_kernels PUBLIC bufsrv_emulator simulated_gpu)

add_executable(simulated_daemon)
target_link_libraries(simulated_daemon PRIVATE simulated_kernels bufsrv_program)
set_target_properties(simulated_daemon PROPERTIES OUTPUT_NAME bufsrv RUNTIME_OUTPUT_DIRECTORY .)

add_library(simulated_core MODULE $<TARGET_OBJECTS:_core>)
target_link_libraries(simulated_core PRIVATE simulated_kernels $<TARGET_PROPERTY:_core,LINK_LIBRARIES>)
target_link_options(simulated_core PRIVATE $<TARGET_PROPERTY:_core,LINK_OPTIONS>)
set_target_properties(simulated_core PROPERTIES PREFIX "" OUTPUT_NAME _core)
