// Stands in for a profiler: NVTX loads it, and it writes each range to the file $NVTX_RECORD.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#include <fstream>

namespace {

int Record(const char* line) {
  if (const char* path = std::getenv("NVTX_RECORD")) {
    std::ofstream(path, std::ios::app) << line << '\n';
  }
  return 0;
}

int Push(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* event) {
  return Record(event->message.ascii);
}

int Pop(nvtxDomainHandle_t /*domain*/) { return Record("end"); }

}  // namespace

extern "C" __attribute__((visibility("default"))) int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t tables) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(tables(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable functions = nullptr;
  unsigned int count = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &functions, &count);
  *functions[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(Push);
  *functions[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(Pop);
  return 1;
}
