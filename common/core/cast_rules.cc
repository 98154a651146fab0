#include "common/core/cast_rules.h"

#include <algorithm>
#include <initializer_list>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv {
namespace {

struct KeyParts {
  absl::string_view layer;  // empty if the key has no dot
  absl::string_view name;
};

KeyParts SplitKey(absl::string_view key) {
  const size_t dot = key.rfind('.');
  if (dot == absl::string_view::npos) return {"", key};
  return {key.substr(0, dot), key.substr(dot + 1)};
}

bool HasAnyOf(absl::string_view name, std::initializer_list<absl::string_view> words) {
  return std::ranges::any_of(words, [&](auto word) { return absl::StrContains(name, word); });
}

bool IsAnyOf(absl::string_view name, std::initializer_list<absl::string_view> words) {
  return std::ranges::find(words, name) != words.end();
}

// Whether the name marks a scale even in a layer with no quantized array, which may be in another
// file, or be an activation.
bool IsAlwaysScale(absl::string_view name) {
  return HasAnyOf(name, {"weight_scale", "input_scale", "output_scale", "absmax", "quant_map"}) ||
         IsAnyOf(name, {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"});
}

// Zero points count as scales. MLX calls them "biases", and Quanto "_shift".
bool IsScaleBesideCodes(absl::string_view name) {
  return (HasAnyOf(name, {"scale", "scaling", "zero"}) ||
          IsAnyOf(name, {"SCB", "biases", "_shift"})) &&
         !HasAnyOf(name, {"layer_scale", "logit_scale"});
}

bool IsFloat8(DType dtype) { return IsFloat(dtype) && ItemSize(dtype) == 1; }

bool MayHoldCodes(DType dtype) {
  return IsFloat8(dtype) || IsOpaque(dtype) || (IsInteger(dtype) && ItemSize(dtype) <= 4);
}

}  // namespace

absl::Status CheckCast(DType from, DType to) {
  if (from == to || (!IsOpaque(from) && !IsOpaque(to))) return absl::OkStatus();
  return Invalid("there is no cast from ", DTypeName(from), " to ", DTypeName(to), ": ",
                 DTypeName(IsOpaque(from) ? from : to),
                 " is only copied bit for bit; cast it in your framework, or view() its bits");
}

absl::Status CastUnquantized(absl::Span<Field> fields, std::optional<DType> wanted) {
  if (!wanted) return absl::OkStatus();
  struct Layer {
    int code_arrays = 0;
    bool has_absmax = false;
  };
  absl::flat_hash_map<absl::string_view, Layer> layers;
  for (const Field& field : fields) {
    const auto [layer, name] = SplitKey(field.key);
    layers[layer].code_arrays += MayHoldCodes(field.dtype) ? 1 : 0;
    layers[layer].has_absmax |= name == "absmax";
  }
  const auto is_scale = [&](const Field& field) {
    const auto [layer, name] = SplitKey(field.key);
    const bool has_other_codes = layers[layer].code_arrays > (MayHoldCodes(field.dtype) ? 1 : 0);
    return IsAlwaysScale(name) || (has_other_codes && IsScaleBesideCodes(name));
  };
  const bool has_scales = std::ranges::any_of(fields, is_scale);
  for (Field& field : fields) {
    if (!IsFloat(field.dtype) || is_scale(field) || (has_scales && IsFloat8(field.dtype))) continue;
    // bitsandbytes may pack its codes into a float array X, whose scales are "X.absmax".
    if (const auto own = layers.find(field.key); own != layers.end() && own->second.has_absmax) {
      continue;
    }
    if (const absl::Status status = CheckCast(field.dtype, *wanted); !status.ok()) {
      return Annotate(Quote(field.key), status);
    }
    field.dtype = *wanted;
  }
  return absl::OkStatus();
}

}  // namespace bufsrv
