#include "server/tickets.h"

#include "absl/time/clock.h"

namespace bufsrv::server {

Tickets::Tickets(absl::Duration ttl, Counter& counter)
    : ttl_(ttl), counter_(counter), expirer_([this] { Expire(); }) {}

Tickets::~Tickets() {
  {
    absl::MutexLock lock(&mutex_);
    stopping_ = true;
    wake_.Signal();
  }
  expirer_.join();
}

uint64_t Tickets::Issue(std::shared_ptr<Block> block) {
  absl::MutexLock lock(&mutex_);
  const uint64_t id = counter_.Next();
  tickets_.emplace(id, Ticket{std::move(block), absl::Now() + ttl_});
  if (!has_alarm_) wake_.Signal();
  return id;
}

void Tickets::Redeem(uint64_t ticket, const Block& block) {
  absl::MutexLock lock(&mutex_);
  const auto found = tickets_.find(ticket);
  if (found != tickets_.end() && found->second.block.get() == &block) tickets_.erase(found);
}

void Tickets::Expire() {
  absl::MutexLock lock(&mutex_);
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
