#include "server/store/tickets.h"

#include "absl/time/clock.h"
#include "common/util/status.h"

namespace bufsrv::server {

Tickets::Tickets(absl::Duration ttl, int64_t most, Counter& counter)
    : ttl_(ttl), most_(most), counter_(counter), expirer_([this] { Expire(); }) {}

Tickets::~Tickets() {
  {
    MutexLock lock(&mutex_);
    stopping_ = true;
    wake_.Signal();
  }
  expirer_.join();
}

int64_t Tickets::size() {
  MutexLock lock(&mutex_);
  return std::ssize(tickets_);
}

absl::StatusOr<uint64_t> Tickets::Issue(std::shared_ptr<Block> block) {
  MutexLock lock(&mutex_);
  if (std::ssize(tickets_) >= most_) {
    return Invalid(most_,
                   " references have yet to be opened, which is the limit (see --max-references);",
                   " open them, or wait for --ticket-ttl");
  }
  const uint64_t id = counter_.Next();
  tickets_.emplace(id, Ticket{std::move(block), absl::Now() + ttl_});
  if (!has_alarm_) wake_.Signal();
  return id;
}

void Tickets::Redeem(uint64_t ticket, const Block& block) {
  MutexLock lock(&mutex_);
  const auto found = tickets_.find(ticket);
  if (found != tickets_.end() && found->second.block.get() == &block) tickets_.erase(found);
}

void Tickets::Expire() {
  MutexLock lock(&mutex_);
  while (!stopping_) {
    while (!tickets_.empty() && tickets_.begin()->second.expiry <= absl::Now()) {
      tickets_.erase(tickets_.begin());
    }
    has_alarm_ = !tickets_.empty();
    wake_.WaitWithDeadline(&mutex_,
                           has_alarm_ ? tickets_.begin()->second.expiry : absl::InfiniteFuture());
  }
}

}  // namespace bufsrv::server
