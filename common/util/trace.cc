#include "common/util/trace.h"

#include <nvtx3/nvToolsExt.h>

namespace bufsrv {
namespace {

nvtxDomainHandle_t Domain() {
  static nvtxDomainHandle_t domain = nvtxDomainCreateA("bufsrv");
  return domain;
}

}  // namespace

Trace::Trace(const char* name) {
  nvtxEventAttributes_t event = {};
  event.version = NVTX_VERSION;
  event.size = sizeof event;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  nvtxDomainRangePushEx(Domain(), &event);
}

Trace::~Trace() { nvtxDomainRangePop(Domain()); }

}  // namespace bufsrv
