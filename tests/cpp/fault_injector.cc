// The CUDA driver loads this from $CUDA_INJECTION64_PATH. When the file $FAULT_TRIGGER appears, it
// makes the process's context fail as a wrong kernel would, and then removes the file.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

namespace {

constexpr const char* kStoreToNull = R"(
  .version 7.0
  .target sm_70
  .address_size 64
  .visible .entry fault() {
    .reg .u64 nowhere;
    mov.u64 nowhere, 0;
    st.global.u64 [nowhere], nowhere;
    ret;
  })";

void Fault() {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
#define CALL(name) reinterpret_cast<decltype(&(name))>(dlsym(driver, #name))
  CUcontext context = nullptr;
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  CALL(cuDevicePrimaryCtxRetain)(&context, 0);
  CALL(cuCtxSetCurrent)(context);
  CALL(cuModuleLoadData)(&module, kStoreToNull);
  CALL(cuModuleGetFunction)(&kernel, module, "fault");
  CALL(cuLaunchKernel)(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr);
  CALL(cuCtxSynchronize)();
#undef CALL
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
  const char* const path = std::getenv("FAULT_TRIGGER");
  if (path == nullptr) return 1;
  std::thread([trigger = std::string(path)] {
    while (access(trigger.c_str(), F_OK) != 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    Fault();
    unlink(trigger.c_str());
  }).detach();
  return 1;
}
