#include "server/names/tickets.h"

#include <map>
#include <set>

#include "common/util/status.h"

namespace bufsrv::server {

int64_t Tickets::size() {
  MutexLock lock(&mutex_);
  return std::ssize(session_of_);
}

absl::StatusOr<uint64_t> Tickets::Issue(std::shared_ptr<Block> block, uint64_t opens,
                                        uint64_t session, int pid) {
  MutexLock lock(&mutex_);
  if (std::ssize(session_of_) >= most_) {
    return Invalid(most_,
                   " references have yet to be opened, which is the limit (see --max-references);",
                   " `bufsrv top` shows their senders");
  }
  auto sender = senders_.find(session);
  if (sender == senders_.end()) sender = senders_.emplace(session, Sender{ProcessId(pid)}).first;
  const uint64_t ticket = counter_.Next();
  sender->second.tickets[ticket] = {std::move(block), opens};
  session_of_.emplace(ticket, session);
  return ticket;
}

void Tickets::Redeem(uint64_t ticket, const Block& block) {
  MutexLock lock(&mutex_);
  const auto session = session_of_.find(ticket);
  if (session == session_of_.end()) return;
  auto& tickets = senders_.at(session->second).tickets;
  Ticket& found = tickets.at(ticket);
  if (found.block.get() != &block || --found.opens_left > 0) return;
  tickets.erase(ticket);
  session_of_.erase(session);
}

void Tickets::EndSession(uint64_t session) {
  MutexLock lock(&mutex_);
  const auto sender = senders_.find(session);
  if (sender == senders_.end()) return;
  if (sender->second.tickets.empty()) {
    senders_.erase(sender);
  } else if (sender->second.process.IsRunning()) {
    timer_.After(absl::Milliseconds(250), [this, session] { EndSession(session); });
  } else {
    timer_.After(ttl_, [this, session] { Expire(session); });
  }
}

std::vector<int> Tickets::PidsSending(const Block& block) {
  std::set<int> pids;
  MutexLock lock(&mutex_);
  for (const auto& [session, sender] : senders_) {
    for (const auto& [number, ticket] : sender.tickets) {
      if (ticket.block->id == block.id) pids.insert(sender.process.pid());
    }
  }
  return {pids.begin(), pids.end()};
}

std::vector<Holding> Tickets::BySender() {
  std::map<std::pair<int, int>, Holding> totals;  // by pid and device
  MutexLock lock(&mutex_);
  for (const auto& [session, sender] : senders_) {
    const int pid = sender.process.pid();
    for (const auto& [number, ticket] : sender.tickets) {
      const Block* const block = ticket.block.get();
      Holding& total = totals.try_emplace({pid, block->device.index()}, Holding{pid, block->device})
                           .first->second;
      ++total.buffers;
      total.bytes += block->extent.size;
    }
  }
  std::vector<Holding> holdings;
  holdings.reserve(totals.size());
  for (const auto& [key, total] : totals) holdings.push_back(total);
  SortLargestFirst(holdings);
  return holdings;
}

void Tickets::Expire(uint64_t session) {
  MutexLock lock(&mutex_);
  const auto sender = senders_.extract(session);
  if (sender.empty()) return;
  for (const auto& [number, ticket] : sender.mapped().tickets) session_of_.erase(number);
}

}  // namespace bufsrv::server
