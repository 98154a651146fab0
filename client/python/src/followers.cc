// What Python adds to a follower: its record of what it has given, and its check of a new version.
#include "client/python/src/sharing.h"

namespace bufsrv::python {
namespace {

// Runs `move(check)` without the GIL, where `check` calls `python_check` with it.
template <typename Move>
auto MoveChecked(nb::handle python_check, const Move& move) {
  CallWithCallback call;
  const binding::VersionCheck check = [&](binding::ReadEntry read) {
    absl::Status status = absl::CancelledError("the check has not returned");
    call.CallBack([&] {
      try {
        python_check(nb::cpp_function([read](const std::string& key) {
          return ToBytes(Blocking([&] { return read(key); }));
        }));
        status = absl::OkStatus();
      } catch (const nb::python_error& error) {
        if (!error.matches(ErrorType("InvalidArgument"))) throw;
        status = Invalid(nb::str(error.value()).c_str());
      }
    });
    return status;
  };
  return call.Run([&] { return move(check); });
}

}  // namespace

nb::any Attachment(const Array& array, nb::handle make) {
  if (binding::AttachmentOf(array) == nullptr) return nb::borrow<nb::any>(nb::none());
  const Array kept = array;  // NOLINT(performance-unnecessary-copy-initialization)
  std::shared_ptr<void>& attachment = *binding::AttachmentOf(kept);
  if (attachment == nullptr) {
    // Meanwhile another thread may close the array, or attach its own.
    std::shared_ptr<void> made = KeepAlive(make());
    if (attachment == nullptr) attachment = std::move(made);
  }
  return nb::borrow<nb::any>(static_cast<PyObject*>(attachment.get()));
}

bool Refresh(Buffer follower, nb::handle timeout, nb::handle check) {
  return MoveChecked(check, [&, limit = ToTimeout(timeout)](const auto& checked) {
    return binding::Refresh(follower, limit, checked);
  });
}

void Wake(Buffer follower, nb::handle timeout, nb::handle check) {
  MoveChecked(check, [&, limit = ToTimeout(timeout)](const auto& checked) {
    return binding::Wake(follower, limit, checked);
  });
}

}  // namespace bufsrv::python
