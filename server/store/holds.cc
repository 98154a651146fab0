#include "server/store/holds.h"

#include <fcntl.h>

#include <algorithm>

#include "common/util/status.h"

namespace bufsrv::server {
namespace {

absl::Status Ended(uint64_t session) {
  return Unavailable("session ", session, " has ended, or was never opened");
}

}  // namespace

absl::StatusOr<uint64_t> Holds::OpenSession(int pid) {
  MutexLock lock(&mutex_);
  if (std::ssize(sessions_) >= max_sessions_) {
    absl::flat_hash_map<int, int> counts;
    std::pair<int, int> most = {0, 0};
    for (const auto& [id, session] : sessions_) {
      most = std::max(most, {++counts[session.pid], session.pid});
    }
    return Invalid("the daemon has ", max_sessions_,
                   " clients, which is the limit (see --max-clients); pid ", most.second, " has ",
                   most.first, " of them");
  }
  newest_session_ = counter_.Next();
  sessions_[newest_session_].pid = pid;
  return newest_session_;
}

size_t Holds::EndSession(uint64_t session) {
  mutex_.Lock();
  const auto ended = sessions_.extract(session);
  if (!ended.empty()) {
    for (const auto& [id, name] : ended.mapped().claims) claimed_.erase(name);
  }
  mutex_.Unlock();
  if (ended.empty()) return 0;
  for (const auto& [id, block] : ended.mapped().holds) block->retire = true;
  allocator_.ForgetSession(session);
  return ended.mapped().holds.size();
}

absl::Status Holds::CheckSession(uint64_t session) {
  MutexLock lock(&mutex_);
  return sessions_.contains(session) ? absl::OkStatus() : Ended(session);
}

absl::StatusOr<Holds::Session*> Holds::FindUnused(const RequestId& request) {
  const auto found = sessions_.find(request.session);
  if (found == sessions_.end()) return Ended(request.session);
  Session& session = found->second;
  if (session.abandoned.erase(request.number) > 0 || session.holds.contains(request.number) ||
      session.claims.contains(request.number)) {
    return Invalid("hold id ", request.number, " has been used before");
  }
  return &session;
}

absl::StatusOr<int> Holds::PidOfUnused(const RequestId& request) {
  MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const Session* session, FindUnused(request));
  return session->pid;
}

absl::Status Holds::Grant(const RequestId& request, const std::shared_ptr<Block>& block) {
  MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(Session* const session, FindUnused(request));
  allocator_.NoteMapped(*block, request.session);
  session->holds.emplace(request.number, block);
  return absl::OkStatus();
}

absl::StatusOr<bool> Holds::Claim(const RequestId& request, const std::string& name) {
  MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(Session* const session, FindUnused(request));
  if (!claimed_.insert(name).second) return false;
  session->claims.emplace(request.number, name);
  return true;
}

void Holds::Release(const RequestId& request) {
  MutexLock lock(&mutex_);
  const auto found = sessions_.find(request.session);
  if (found == sessions_.end() || found->second.holds.erase(request.number) > 0) return;
  if (const auto claim = found->second.claims.extract(request.number)) {
    claimed_.erase(claim.mapped());
    return;
  }
  // Most abandoned requests never come to a grant, so only the newest are remembered.
  constexpr size_t kRemembered = 1024;
  absl::btree_set<uint64_t>& abandoned = found->second.abandoned;
  abandoned.insert(request.number);
  if (abandoned.size() > kRemembered) abandoned.erase(abandoned.begin());
}

Fd Holds::DescriptorOf(const RequestId& request) {
  MutexLock lock(&mutex_);
  const auto session = sessions_.find(request.session);
  if (session == sessions_.end()) return {};
  const auto hold = session->second.holds.find(request.number);
  if (hold == session->second.holds.end() || hold->second->extent.allocation == nullptr) return {};
  return Fd(fcntl(hold->second->extent.allocation->region->descriptor(), F_DUPFD_CLOEXEC, 0));
}

void Holds::ForEach(absl::FunctionRef<void(uint64_t session, int pid, const Block&)> visit) {
  MutexLock lock(&mutex_);
  for (const auto& [id, session] : sessions_) {
    for (const auto& [hold, block] : session.holds) visit(id, session.pid, *block);
  }
}

absl::flat_hash_map<uint64_t, absl::btree_set<int>> Holds::PidsByBlock() {
  absl::flat_hash_map<uint64_t, absl::btree_set<int>> pids;
  ForEach([&](uint64_t /*session*/, int pid, const Block& block) { pids[block.id].insert(pid); });
  return pids;
}

std::vector<Holding> Holds::ByProcess() {
  absl::flat_hash_set<std::pair<int, uint64_t>> counted;
  absl::flat_hash_map<std::pair<int, int>, size_t> places;
  std::vector<Holding> holdings;
  ForEach([&](uint64_t /*session*/, int pid, const Block& block) {
    if (!counted.emplace(pid, block.id).second) return;
    const auto [place, is_new] =
        places.emplace(std::pair(pid, block.device.index()), holdings.size());
    if (is_new) holdings.push_back({pid, block.device});
    ++holdings[place->second].buffers;
    holdings[place->second].bytes += block.extent.size;
  });
  std::sort(holdings.begin(), holdings.end(), [](const Holding& a, const Holding& b) {
    return std::pair(b.bytes, a.pid) < std::pair(a.bytes, b.pid);
  });
  return holdings;
}

int64_t Holds::session_count() {
  MutexLock lock(&mutex_);
  return std::ssize(sessions_);
}

uint64_t Holds::newest_session() {
  MutexLock lock(&mutex_);
  return newest_session_;
}

}  // namespace bufsrv::server
