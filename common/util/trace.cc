#include "common/util/trace.h"

#include <nvtx3/nvToolsExt.h>

namespace bufsrv {
namespace {

// Made at load time, so that no fork can come in the middle of NVTX's start.
// NOLINTNEXTLINE(misc-misplaced-const,bugprone-throwing-static-initialization): it is C
const nvtxDomainHandle_t trace_domain = nvtxDomainCreateA("bufsrv");

}  // namespace

Trace::Trace(const char* name) {
  nvtxEventAttributes_t event = {};
  event.version = NVTX_VERSION;
  event.size = sizeof event;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  nvtxDomainRangePushEx(trace_domain, &event);
}

Trace::~Trace() { nvtxDomainRangePop(trace_domain); }

}  // namespace bufsrv
