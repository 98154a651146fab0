#include "client/cpp/buffer/load.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "client/cpp/buffer/claim.h"
#include "client/cpp/buffer/progress.h"
#include "client/cpp/buffer/put.h"
#include "client/cpp/buffer/sharing.h"
#include "common/core/cast_rules.h"
#include "common/core/chunks.h"
#include "common/files/checkpoint.h"
#include "common/util/clock.h"
#include "kernels/ingest.h"

namespace bufsrv::internal {
namespace {

using files::Checkpoint;
using files::StoredArray;

// Where an Intake's bytes are.
struct Stretch {
  const files::InputFile* file;
  int64_t position;
  int64_t bytes;
  int swap_width;  // 1 if they are in our order
};

struct Plan {
  std::vector<kernels::Intake> intakes;
  std::vector<Stretch> stretches;
  int64_t bytes = 0;
};

absl::Status AddToPlan(const files::InputFile& file, const StoredArray& array, Layout target,
                       Plan& plan) {
  if (target.elements() == 0) return absl::OkStatus();
  if (array.fortran) {
    Dims reversed(target.rank());
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    ASSIGN_OR_RETURN(target, target.Permute(reversed));
  }
  const DType dtype = array.layout.dtype();
  const int swap_width = array.big_endian ? ItemSize(dtype) / (IsComplex(dtype) ? 2 : 1) : 1;
  const int64_t most = kernels::kMaxIntakeBytes / ItemSize(dtype) * ItemSize(target.dtype());
  int64_t position = array.position;
  plan.bytes += array.layout.nbytes();
  return ForEachChunk(target, most, [&](const Layout& chunk) {
    const int64_t bytes = chunk.elements() * ItemSize(dtype);
    plan.intakes.push_back({dtype, chunk});
    plan.stretches.push_back({&file, std::exchange(position, position + bytes), bytes, swap_width});
    return absl::OkStatus();
  });
}

absl::Status ReadStretch(const Stretch& stretch, std::byte* into) {
  if (const absl::Status status = stretch.file->Read(stretch.position, stretch.bytes, into);
      !status.ok()) {
    return Annotate(QuotePath(stretch.file->path()), status);
  }
  for (int64_t at = 0; stretch.swap_width > 1 && at < stretch.bytes; at += stretch.swap_width) {
    std::reverse(into + at, into + at + stretch.swap_width);
  }
  return absl::OkStatus();
}

absl::Status RunPlan(const Plan& plan, const Buffer& memory, const std::string& name,
                     const Interruption& interruption) {
  const Progress progress(name, plan.bytes);
  const std::thread::id caller = std::this_thread::get_id();
  absl::Time looked = MonotonicNow();
  std::atomic<int64_t> done = 0;
  const auto read = [&](int64_t index, std::byte* into) {
    RETURN_IF_ERROR(ReadStretch(plan.stretches[index], into));
    done += plan.stretches[index].bytes;
    if (std::this_thread::get_id() != caller ||
        MonotonicNow() - looked < absl::FromChrono(kWaitSlice)) {
      return absl::OkStatus();
    }
    looked = MonotonicNow();
    progress.Show(done);
    return interruption.Check();
  };
  return kernels::Ingest(plan.intakes, AsOperand(memory).base, memory.device(), read);
}

// The checkpoint's arrays in order, each with the dtype that it has once it is loaded.
absl::StatusOr<std::vector<Field>> LoadedFields(const Checkpoint& checkpoint,
                                                const LoadOptions& options) {
  std::vector<Field> fields;
  for (const Checkpoint::Shard& shard : checkpoint.shards) {
    for (const StoredArray& array : shard.arrays) {
      fields.push_back({array.key, array.layout.shape(), array.layout.dtype()});
    }
  }
  if (checkpoint.is_bundle) {
    RETURN_IF_ERROR(CastUnquantized(absl::MakeSpan(fields), options.dtype));
  } else if (options.dtype) {
    fields.front().dtype = *options.dtype;
  }
  return fields;
}

absl::StatusOr<Stored> MakeRoom(Session& session, const Checkpoint& checkpoint,
                                absl::Span<const Field> fields, const LoadOptions& options,
                                const Interruption& interruption) {
  const AllocateOptions where = {.device = options.device,
                                 .durable = options.durable,
                                 .readonly = options.readonly,
                                 .evictable = options.evictable};
  if (!checkpoint.is_bundle) {
    const StoredArray& array = checkpoint.shards.front().arrays.front();
    ASSIGN_OR_RETURN(const Layout layout,
                     Layout::Contiguous(fields.front().dtype, array.layout.shape()));
    RETURN_IF_ERROR(kernels::CheckCopy(array.layout, layout, {}));
    return Allocate(session, layout.shape(), layout.dtype(), where, /*zero=*/false, interruption);
  }
  ASSIGN_OR_RETURN(BundleTable table, BundleTable::Pack(fields));
  table.set_untrusted(true);
  return Allocate(session, std::move(table), where, /*zero=*/false, interruption);
}

absl::Status Fill(Stored& stored, const Checkpoint& checkpoint, const std::string& name,
                  const Interruption& interruption) {
  const auto* const bundle = std::get_if<Bundle>(&stored);
  const Buffer& memory = MemoryOf(stored);
  Plan plan;
  for (const auto& [file, arrays] : checkpoint.shards) {
    for (const StoredArray& array : arrays) {
      const Layout& target =
          bundle != nullptr ? *TableOf(*bundle).Find(array.key) : memory.layout();
      RETURN_IF_ERROR(AddToPlan(file, array, target, plan));
    }
  }
  RETURN_IF_ERROR(RunPlan(plan, memory, name, interruption));
  for (const auto& [file, arrays] : checkpoint.shards) {
    RETURN_IF_ERROR(Annotate(QuotePath(file.path()), file.CheckUnchanged()));
  }
  return absl::OkStatus();
}

// Returns the load's fingerprint: bytes that are equal for two loads that would give the same
// result. The protocol calls it `origin`.
absl::StatusOr<std::string> FingerprintOf(const Checkpoint& checkpoint,
                                          absl::Span<const Field> fields,
                                          const LoadOptions& options) {
  bool casts = false;
  const Field* field = fields.data();
  for (const auto& [file, arrays] : checkpoint.shards) {
    for (const StoredArray& array : arrays) {
      casts |= (field++)->dtype != array.layout.dtype();
    }
  }
  ASSIGN_OR_RETURN(const std::string device, DeviceToWire(options.device));
  return absl::StrCat(checkpoint.stamp, device, " ",
                      casts && options.dtype ? DTypeName(*options.dtype) : "");
}

}  // namespace

absl::StatusOr<Stored> Load(Session& session, const std::string& path, const std::string& name,
                            const LoadOptions& options, const Interruption& interruption) {
  RETURN_IF_ERROR(CheckName(name));
  ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path));
  ASSIGN_OR_RETURN(const std::vector<Field> fields,
                   Annotate(QuotePath(path), LoadedFields(checkpoint, options)));
  v1::ClaimRequest request;
  request.set_name(name);
  RETURN_IF_ERROR(SetTraits(options, request));
  ASSIGN_OR_RETURN(*request.mutable_origin(), FingerprintOf(checkpoint, fields, options));

  std::optional<Stored> loaded;
  const auto claim_or_get = [&]() -> absl::StatusOr<bool> {
    Claim claim(session);
    ASSIGN_OR_RETURN(const v1::ClaimResponse answer, claim.Ask(request, interruption));
    if (answer.granted()) {
      ASSIGN_OR_RETURN(
          Stored stored,
          Annotate(QuotePath(path), MakeRoom(session, checkpoint, fields, options, interruption)));
      RETURN_IF_ERROR(Fill(stored, checkpoint, name, interruption));
      RETURN_IF_ERROR(PublishFinished(MemoryOf(stored),
                                      checkpoint.is_bundle ? Part::kBundle : Part::kView, name,
                                      checkpoint.metadata, interruption, request.origin())
                          .status());
      loaded = std::move(stored);
    } else if (answer.has_version()) {
      absl::StatusOr<Stored> found = Get(session, name, {}, interruption);
      if (!absl::IsNotFound(found.status())) RETURN_IF_ERROR(found.status());
      // The name may have been replaced or deleted since the answer.
      if (found.ok() && MemoryOf(*found).version() == answer.version()) loaded = *std::move(found);
    }
    return loaded.has_value();
  };
  RETURN_IF_ERROR(WaitUntil(claim_or_get, kClaimBackoff, interruption).status());
  return *std::move(loaded);  // NOLINT(bugprone-unchecked-optional-access): it waits for ever
}

}  // namespace bufsrv::internal
