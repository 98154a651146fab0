#include "client/cpp/buffer/claim.h"

#include <algorithm>
#include <map>
#include <thread>
#include <tuple>

#include "client/cpp/buffer/sharing.h"
#include "common/core/cast_rules.h"

namespace bufsrv::internal {
namespace {

// The claims that this process has, each with its thread, its daemon's id and its name.
struct GrantedClaims {
  Mutex mutex;
  std::map<const Claim*, std::tuple<std::thread::id, uint64_t, std::string>> all
      ABSL_GUARDED_BY(mutex);
};

// Describes the first array that a put with this dtype would have cast. Empty if there is none.
std::string FindOtherDType(Stored& stored, DType dtype) {
  const auto contrast = [&](DType has) {
    return absl::StrCat(" is ", DTypeName(has), ", not ", DTypeName(dtype));
  };
  const auto* const bundle = std::get_if<Bundle>(&stored);
  if (bundle == nullptr) {
    const DType has = MemoryOf(stored).dtype();
    return has == dtype ? "" : "it" + contrast(has);
  }
  const auto& entries = TableOf(*bundle).entries();
  std::vector<Field> fields;
  fields.reserve(entries.size());
  for (const auto& [key, layout] : entries) fields.push_back({key, layout.shape(), layout.dtype()});
  if (const absl::Status cast = CastUnquantized(absl::MakeSpan(fields), dtype); !cast.ok()) {
    return absl::StrCat("has no such dtype: ", cast.message());
  }
  for (size_t index = 0; index < fields.size(); ++index) {
    const DType has = entries[index].layout.dtype();
    if (has != fields[index].dtype) return "its " + Quote(fields[index].key) + contrast(has);
  }
  return "";
}

// Describes the first option that `stored` does not meet, as in "is writable". Empty if it meets
// them all.
std::string FindUnmetOption(Stored& stored, const PutOptions& wanted) {
  const Buffer& memory = MemoryOf(stored);
  if (wanted.readonly && !memory.readonly()) return "is writable";
  if (wanted.durable && !memory.durable()) return "is not durable";
  if (wanted.evictable && !Hold::Of(memory).is_evictable) return "is not evictable";
  if (wanted.device && *wanted.device != memory.device()) {
    return absl::StrCat("is on ", memory.device().ToString(), ", not ", wanted.device->ToString());
  }
  return wanted.dtype ? FindOtherDType(stored, *wanted.dtype) : "";
}

}  // namespace

Claim::~Claim() {
  if (!session_->connection().is_inherited()) session_->connection().Release(request_);
  auto& granted = OnePerProcess<GrantedClaims>();
  MutexLock lock(&granted.mutex);
  granted.all.erase(this);
}

absl::StatusOr<v1::ClaimResponse> Claim::Ask(v1::ClaimRequest& request,
                                             const Interruption& interruption) {
  request_ = session_->NewRequest(*request.mutable_holder());
  ASSIGN_OR_RETURN(v1::ClaimResponse answer,
                   session_->Ask<v1::ClaimResponse>("Claim", request, interruption));
  const std::tuple key(std::this_thread::get_id(), session_->connection().daemon_id(),
                       request.name());
  auto& granted = OnePerProcess<GrantedClaims>();
  MutexLock lock(&granted.mutex);
  if (answer.granted()) {
    granted.all.emplace(this, key);
  } else if (!answer.has_version() &&
             std::ranges::any_of(granted.all, [&](auto& each) { return each.second == key; })) {
    return Invalid("making ", Quote(request.name()), " needs that name itself");
  }
  return answer;
}

absl::StatusOr<StoredOrClaim> GetOrClaim(Session& session, const std::string& name,
                                         const PutOptions& wanted, absl::Duration timeout,
                                         const Interruption& interruption) {
  RETURN_IF_ERROR(CheckTimeout(timeout));
  StoredOrClaim result = nullptr;
  const auto get = [&]() -> absl::StatusOr<bool> {
    absl::StatusOr<Stored> found = Get(session, name, {}, interruption);
    if (absl::IsNotFound(found.status())) return false;
    RETURN_IF_ERROR(found.status());
    if (const std::string unmet = FindUnmetOption(*found, wanted); !unmet.empty()) {
      return Invalid(Quote(name), " exists, and ", unmet, "; delete it first, or use another name");
    }
    result = *std::move(found);
    return true;
  };
  const auto get_or_claim = [&]() -> absl::StatusOr<bool> {
    if (absl::StatusOr<bool> found = get(); found.value_or(true)) return found;
    auto claim = std::make_shared<Claim>(session);
    v1::ClaimRequest request;
    request.set_name(name);
    ASSIGN_OR_RETURN(const v1::ClaimResponse answer, claim->Ask(request, interruption));
    if (!answer.granted()) return answer.has_version() ? get() : false;
    // A load may have published it since the first look. If so, this replaces the claim.
    result = std::move(claim);
    RETURN_IF_ERROR(get().status());
    return true;
  };
  ASSIGN_OR_RETURN(const bool in_time,
                   WaitUntil(get_or_claim, kClaimBackoff, interruption, timeout));
  if (in_time) return result;
  return absl::DeadlineExceededError(absl::StrCat("another caller is making ", Quote(name),
                                                  ", and has not finished ", Within(timeout)));
}

}  // namespace bufsrv::internal
