// An orphan is a daemon whose folder or socket has been deleted. It moves to a refuge, a new folder
// in /tmp, so that what it stores can still be reached. A library replaces an idle daemon of
// another version by making it an orphan (client/cpp/session/mismatch.h).
#ifndef BUFSRV_SERVER_PROCESS_ORPHANS_H_
#define BUFSRV_SERVER_PROCESS_ORPHANS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// Makes an empty refuge for the daemon that started at `home`.
absl::StatusOr<Address> MakeRefuge(const Address& home);
void RemoveRefuge(const Address& refuge);

struct Refuge {
  Address address;
  std::string home;
};
// This user's refuges. An orphan that was killed has left its own behind.
std::vector<Refuge> FindRefuges();

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_ORPHANS_H_
