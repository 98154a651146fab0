#include "common/files/json.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::files {
namespace {

class Walker final : public nlohmann::json::json_sax_t {
 public:
  using Visit = absl::FunctionRef<absl::Status(JsonPath, const JsonValue&)>;

  explicit Walker(Visit visit) : visit_(visit) {}

  const absl::Status& status() const { return status_; }

  bool null() override { return Give(JsonKind::kOther); }
  bool boolean(bool /*value*/) override { return Give(JsonKind::kOther); }
  bool number_integer(int64_t /*value*/) override { return Give(JsonKind::kOther); }
  bool number_unsigned(uint64_t value) override { return Give(value); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return Give(JsonKind::kOther);
  }
  bool string(std::string& value) override { return Give(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return Give(JsonKind::kOther); }
  bool start_object(size_t /*size*/) override { return Enter(JsonKind::kObject); }
  bool start_array(size_t /*size*/) override { return Enter(JsonKind::kList); }
  bool key(std::string& key) override {
    path_.back() = std::move(key);
    return true;
  }
  bool end_object() override {
    path_.pop_back();
    return true;
  }
  bool end_array() override { return end_object(); }

  bool parse_error(size_t position, const std::string& token,
                   const nlohmann::json::exception& /*error*/) override {
    status_ = Invalid("it is not valid JSON in UTF-8, at byte ", position, ", near ", Quote(token));
    return false;
  }

 private:
  bool Give(const JsonValue& value) { return (status_ = visit_(path_, value)).ok(); }

  bool Enter(JsonKind kind) {
    constexpr size_t kDeepest = 64;
    if (path_.size() == kDeepest) {
      status_ = Invalid("it nests more than ", kDeepest, " deep");
      return false;
    }
    if (!Give(kind)) return false;
    path_.emplace_back();
    return true;
  }

  const Visit visit_;
  std::vector<std::string> path_;
  absl::Status status_;
};

}  // namespace

absl::Status WalkJson(const std::string& text,
                      absl::FunctionRef<absl::Status(JsonPath, const JsonValue&)> visit) {
  Walker walker(visit);
  nlohmann::json::sax_parse(text, &walker);
  return walker.status();
}

}  // namespace bufsrv::files
