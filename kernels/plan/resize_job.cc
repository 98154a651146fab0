#include "kernels/plan/resize_job.h"

#include <algorithm>
#include <array>

#include "common/util/status.h"
#include "kernels/plan/problem.h"

namespace bufsrv::kernels {
namespace {

// What one ImageOperand holds.
struct Batch {
  Picture first;
  int64_t count;
  int64_t step;
  int64_t chroma_step;
  int64_t channels;
};

// An array seen as N x H x W x C.
struct Axes4 {
  std::array<int64_t, 4> shape = {1, 1, 1, 1};
  std::array<int64_t, 4> strides = {};
};

// `layout` has H and W, with N in front of them if `is_batch`, and perhaps C behind.
Axes4 Widen(const Layout& layout, bool is_batch) {
  Axes4 axes;
  std::ranges::copy(layout.shape(), axes.shape.begin() + (is_batch ? 0 : 1));
  std::ranges::copy(layout.strides(), axes.strides.begin() + (is_batch ? 0 : 1));
  return axes;
}

const std::byte* FirstElement(const Operand& operand) {
  return operand.base + operand.layout.offset();
}

std::string ShapeOf(const Operand& operand) { return FormatDims(operand.layout.shape()); }

bool IsReal(DType dtype) { return dtype != DType::kBool && !IsComplex(dtype) && !IsOpaque(dtype); }

absl::Status CheckSize(int64_t height, int64_t width, const Layout& layout) {
  if (std::min(height, width) >= 1 && std::max(height, width) <= kMaxImageSide &&
      height * width <= kMaxImagePixels) {
    return absl::OkStatus();
  }
  return Invalid("has the shape ", FormatDims(layout.shape()), "; a side must have 1 to ",
                 kMaxImageSide, " pixels, and an image at most ", kMaxImagePixels);
}

Batch MakeBatch(const Operand& pixels, const Axes4& axes, int64_t height) {
  const auto& [item, row, pixel, channel] = axes.strides;
  return {{FirstElement(pixels), nullptr, row, pixel, channel, 0, 0, static_cast<int32_t>(height),
           static_cast<int32_t>(axes.shape[2])},
          axes.shape[0],
          item,
          0,
          axes.shape[3]};
}

// This function's errors and the next one's are predicates, to follow a subject like "image 3".
absl::StatusOr<Batch> ReadChannels(const ImageOperand& image) {
  const Layout& layout = image.pixels.layout;
  if (image.chroma) return Invalid("is a pair of planes, which only the format 'nv12' takes");
  using enum DType;
  const DType dtype = layout.dtype();
  if (dtype != kUint8 && dtype != kUint16 && dtype != kFloat16 && dtype != kFloat32) {
    return Invalid("is ", DTypeName(dtype), "; an image is uint8, uint16, float16 or float32");
  }
  const bool has_rank = layout.rank() >= 2 && layout.rank() <= 4;
  const Axes4 axes = has_rank ? Widen(layout, layout.rank() == 4) : Axes4();
  if (const int64_t channels = axes.shape[3];
      !has_rank || (channels != 1 && channels != 3 && channels != 4)) {
    return Invalid("has the shape ", ShapeOf(image.pixels),
                   "; an image is H x W x C and a batch N x H x W x C, with 1, 3 or 4 channels."
                   " If the channels come first, permute it");
  }
  RETURN_IF_ERROR(CheckSize(axes.shape[1], axes.shape[2], layout));
  return MakeBatch(image.pixels, axes, axes.shape[1]);
}

absl::StatusOr<Batch> ReadNv12(const ImageOperand& image) {
  const Layout& layout = image.pixels.layout;
  for (const Operand* plane : {&image.pixels, image.chroma ? &*image.chroma : &image.pixels}) {
    if (plane->layout.dtype() == DType::kUint8) continue;
    return Invalid("is ", DTypeName(plane->layout.dtype()), "; NV12 is uint8");
  }
  // An NV12 image's width is even, so a last axis of size 1 is a channel.
  const int rank = layout.rank() - (layout.rank() > 2 && layout.shape().back() == 1 ? 1 : 0);
  const bool has_rank = rank == 2 || rank == 3;
  const Axes4 axes = has_rank ? Widen(layout, rank == 3) : Axes4();
  const auto [count, rows, width, unused] = axes.shape;
  if (!has_rank || width % 2 != 0 || rows % (image.chroma ? 2 : 3) != 0) {
    if (!image.chroma) {
      return Invalid("has the shape ", ShapeOf(image.pixels),
                     "; NV12 is 3H/2 x W, where H and W are even");
    }
    return Invalid("has the planes ", ShapeOf(image.pixels), " and ", ShapeOf(*image.chroma),
                   "; the first must be H x W, where H and W are even");
  }
  const int64_t height = image.chroma ? rows : rows / 3 * 2;
  RETURN_IF_ERROR(CheckSize(height, width, layout));
  Batch batch = MakeBatch(image.pixels, axes, height);
  batch.channels = 3;

  Axes4 chroma = axes;
  batch.first.chroma = batch.first.data + height * batch.first.row;
  if (image.chroma) {
    const int extra = image.chroma->layout.rank() - rank;
    chroma = extra == 0 || extra == 1 ? Widen(image.chroma->layout, rank == 3) : Axes4();
    if (chroma.shape != std::array<int64_t, 4>{count, height / 2, width / 2, 2} &&
        chroma.shape != std::array<int64_t, 4>{count, height / 2, width, 1}) {
      return Invalid("has the planes ", ShapeOf(image.pixels), " and ", ShapeOf(*image.chroma),
                     "; the chroma of H x W is H/2 x W/2 x 2, or H/2 x W");
    }
    batch.first.chroma = FirstElement(*image.chroma);
  }
  const bool has_pairs = chroma.shape[3] == 2;
  batch.chroma_step = chroma.strides[0];
  batch.first.chroma_row = chroma.strides[1];
  batch.first.chroma_pixel = chroma.strides[2] * (has_pairs ? 1 : 2);
  batch.first.channel = chroma.strides[has_pairs ? 3 : 2];
  return batch;
}

// Whether the NV12 images, taken two at a time, also fit as the planes of half as many.
bool MayBePlanes(const ResizeInput& input) {
  if (input.images.size() % 2 != 0) return false;
  for (size_t index = 0; index < input.images.size(); index += 2) {
    const ImageOperand& luma = input.images[index];
    const ImageOperand& chroma = input.images[index + 1];
    const int64_t samples = chroma.pixels.layout.elements();
    if (luma.chroma || chroma.chroma || samples == 0 ||
        samples != luma.pixels.layout.elements() / 2 ||
        !ReadNv12({luma.pixels, chroma.pixels}).ok()) {
      return false;
    }
  }
  return true;
}

absl::Status ReadImages(const ResizeInput& input, PixelFormat format, ResizeJob& job) {
  if (input.images.empty()) return Invalid("there are no images");
  if (format == PixelFormat::kNv12 && MayBePlanes(input)) {
    return Invalid("images 0 and 1 have the shapes ", ShapeOf(input.images[0].pixels), " and ",
                   ShapeOf(input.images[1].pixels),
                   ", as the planes of one image do. Pass planes as a pair: [(y, uv)]. If they are"
                   " whole frames, make one a batch: [a, b[None]]");
  }
  Scene& scene = job.scene;
  const Operand& first = input.images.front().pixels;
  scene.is_nv12 = format == PixelFormat::kNv12;
  scene.is_batch = input.images.size() == 1;
  scene.dtype = first.layout.dtype();
  job.pictures.reserve(input.images.size());
  for (size_t index = 0; index < input.images.size(); ++index) {
    const ImageOperand& image = input.images[index];
    absl::StatusOr<Batch> batch = scene.is_nv12 ? ReadNv12(image) : ReadChannels(image);
    if (!batch.ok()) return Invalid("image ", index, " ", batch.status().message());
    if (index == 0) scene.channels = static_cast<int>(batch->channels);
    if (batch->channels != scene.channels || image.pixels.layout.dtype() != scene.dtype) {
      return Invalid("image ", index, " is ", DTypeName(image.pixels.layout.dtype()), " ",
                     ShapeOf(image.pixels), " and image 0 is ", DTypeName(scene.dtype), " ",
                     ShapeOf(first), "; they must have the same dtype and channels");
    }
    scene.images += batch->count;
    if (scene.images > kMaxImages) return Invalid("there are more than ", kMaxImages, " images");
    scene.step = batch->step;
    scene.chroma_step = batch->chroma_step;
    for (int64_t i = 0; i < (scene.is_batch ? 1 : batch->count); ++i) {
      Picture& picture = job.pictures.emplace_back(batch->first);
      picture.data += i * batch->step;
      picture.chroma += i * batch->chroma_step;
    }
  }
  if (format == PixelFormat::kBgr && scene.channels == 1) {
    return Invalid("the format 'bgr' needs 3 or 4 channels, and image 0 has the shape ",
                   ShapeOf(first));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> CountResults(const ResizeInput& input, int64_t images) {
  if (!input.boxes) {
    if (input.sources) return Invalid("`sources` names each box's image, so it needs `boxes`");
    return images;
  }
  const Layout& boxes = input.boxes->layout;
  // An array that is made from an empty list of boxes has no second axis.
  const bool has_shape = boxes.shape() == Dims{0} || (boxes.rank() == 2 && boxes.shape()[1] == 4);
  if (!has_shape || !IsReal(boxes.dtype())) {
    return Invalid("`boxes` is ", DTypeName(boxes.dtype()), " ", ShapeOf(*input.boxes),
                   "; it must be K x 4 numbers: x0, y0, x1, y1");
  }
  const int64_t count = boxes.shape()[0];
  if (count > kMaxImages) return Invalid("there are ", count, " boxes; the most is ", kMaxImages);
  if (!input.sources) {
    if (count == images || count == 0) return count;
    return Invalid("`boxes` has the shape ", ShapeOf(*input.boxes), " and the number of images is ",
                   images, "; give one box for each image, or say in `sources` which is whose");
  }
  const Layout& sources = input.sources->layout;
  if (sources.shape() != Dims{count} || (count > 0 && !IsInteger(sources.dtype()))) {
    return Invalid("`sources` is ", DTypeName(sources.dtype()), " ", ShapeOf(*input.sources),
                   " and `boxes` has the shape ", ShapeOf(*input.boxes),
                   "; there must be one integer for each box");
  }
  return count;
}

// Returns a hint to append to an error, if the caller may have forgotten to name the format NV12.
const char* HintAtNv12(const ResizeInput& input, const Scene& scene, int64_t channels) {
  const Layout& first = input.images.front().pixels.layout;
  const bool may_be_nv12 = !scene.is_nv12 && channels == 3 && first.dtype() == DType::kUint8 &&
                           first.rank() == 2 && first.shape()[0] % 3 == 0;
  return may_be_nv12 ? ". If the images are NV12, pass format='nv12'" : "";
}

// Returns a hint to append to the error for an `out` of the wrong shape.
const char* HintAtOut(const ResizeInput& input, const Scene& scene, const Dims& shape) {
  if (shape.size() != 4 || shape[1] == scene.channels) return "";
  if (shape[3] != scene.channels) return HintAtNv12(input, scene, shape[1]);
  return ". If `out` is N x H x W x C, pass its permute(0, 3, 1, 2)";
}

// Checks the input, and fills in all of the job but its canvas.
absl::StatusOr<ResizeJob> ReadInput(const ResizeInput& input, const Resizing& how) {
  ResizeJob job;
  RETURN_IF_ERROR(ReadImages(input, how.format, job));
  Scene& scene = job.scene;
  ASSIGN_OR_RETURN(scene.results, CountResults(input, scene.images));
  for (const auto& [what, values] : {std::pair("fill", &how.fill), std::pair("scale", &how.scale),
                                     std::pair("offset", &how.offset)}) {
    if (values->size() <= 1 || std::ssize(*values) == scene.channels) continue;
    return Invalid("the ", what, " has the shape (", values->size(),
                   ",); give one number, or one for each of the result's ", scene.channels,
                   " channels", HintAtNv12(input, scene, std::ssize(*values)));
  }
  scene.filter = how.filter;
  scene.antialias = how.antialias;
  scene.fit = how.fit;
  return job;
}

absl::Status CheckResult(const Layout& out) {
  if (!IsReal(out.dtype())) {
    return Invalid("the result is ", DTypeName(out.dtype()), "; it must be an integer or a float",
                   " that has casts");
  }
  if (const absl::Status size = CheckSize(out.shape()[2], out.shape()[3], out); !size.ok()) {
    return Invalid("the result ", size.message());
  }
  return out.IsContiguous() ? absl::OkStatus() : Problem::Make(out, out, {}).status();
}

ColorConversion MakeColorConversion(const Resizing& how) {
  const auto [red, blue] =
      how.matrix == ColorMatrix::kBt601 ? std::pair(0.299, 0.114) : std::pair(0.2126, 0.0722);
  // A byte is 256 * (its Sample() - 1).
  const double luma = 256.0 / (how.full_range ? 255 : 219);
  const double chroma = 256.0 / (how.full_range ? 255 : 224);
  const double black = luma * (1 + (how.full_range ? 0 : 16.0 / 256));
  constexpr double kGrey = 1.5;
  const double red_v = 2 * (1 - red) * chroma;
  const double blue_u = 2 * (1 - blue) * chroma;
  const double green_u = -blue_u * blue / (1 - red - blue);
  const double green_v = -red_v * red / (1 - red - blue);
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {narrow(luma),
          narrow(red_v),
          narrow(green_u),
          narrow(green_v),
          narrow(blue_u),
          {narrow(-black - kGrey * red_v), narrow(-black - kGrey * (green_u + green_v)),
           narrow(-black - kGrey * blue_u)}};
}

// Returns the result's channel for each of the source's. Channels with a negative stride, as in
// `bgr[..., ::-1]`, are reversed, since the fast readers need a positive one.
std::array<int, kMaxImageChannels> OrderChannels(PixelFormat format, ResizeJob& job) {
  std::array order = {0, 1, 2, 3};
  if (format == PixelFormat::kBgr) std::swap(order[0], order[2]);
  const auto goes_backwards = [](const Picture& picture) { return picture.channel < 0; };
  if (job.scene.is_nv12 || !std::ranges::all_of(job.pictures, goes_backwards)) return order;
  std::reverse(order.begin(), order.begin() + job.scene.channels);
  for (Picture& picture : job.pictures) {
    picture.data += picture.channel * (job.scene.channels - 1);
    picture.channel = -picture.channel;
  }
  return order;
}

void SetCanvas(const Operand& out, const Resizing& how, ResizeJob& job) {
  const std::array order = OrderChannels(how.format, job);
  const Dims& strides = out.layout.strides();
  Canvas& canvas = job.scene.canvas;
  canvas.data = out.base + out.layout.offset() + order[0] * strides[1];
  canvas.item = strides[0];
  canvas.row = strides[2];
  canvas.pixel = strides[3];
  canvas.height = static_cast<int32_t>(out.layout.shape()[2]);
  canvas.width = static_cast<int32_t>(out.layout.shape()[3]);
  canvas.dtype = out.layout.dtype();
  for (int c = 0; c < job.scene.channels; ++c) {
    const auto pick = [&](const std::vector<double>& values, double otherwise) {
      return static_cast<float>(values.empty() ? otherwise : values[order[c] % values.size()]);
    };
    canvas.channels[c] = (order[c] - order[0]) * strides[1];
    canvas.scale[c] = pick(how.scale, 1);
    canvas.offset[c] = pick(how.offset, 0);
    canvas.fill[c] = std::fma(pick(how.fill, 0), canvas.scale[c], canvas.offset[c]);
    if (job.scene.is_nv12) canvas.scale[c] *= 255;  // The colour conversion gives 0..1.
  }
}

}  // namespace

absl::StatusOr<Layout> ResizedLayout(const ResizeInput& input, int64_t height, int64_t width,
                                     DType dtype, const Resizing& how) {
  ASSIGN_OR_RETURN(const ResizeJob job, ReadInput(input, how));
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, {job.scene.results, job.scene.channels,
                                                             height, width}));
  RETURN_IF_ERROR(CheckResult(layout));
  return layout;
}

absl::StatusOr<ResizeJob> ResizeJob::Make(const ResizeInput& input, const Operand& out,
                                          const Resizing& how) {
  const Dims& shape = out.layout.shape();
  if (input.images.empty() && shape.size() == 4 && shape[0] == 0) {
    ASSIGN_OR_RETURN(const int64_t results, CountResults(input, 0));
    RETURN_IF_ERROR(CheckResult(out.layout));
    if (results == 0) return ResizeJob();
  }
  ASSIGN_OR_RETURN(ResizeJob job, ReadInput(input, how));
  if (shape.size() != 4 || shape[0] != job.scene.results || shape[1] != job.scene.channels) {
    return Invalid("`out` has the shape ", ShapeOf(out), ", and must be (", job.scene.results, ", ",
                   job.scene.channels, ", H, W): image 0 has the shape ",
                   ShapeOf(input.images.front().pixels),
                   input.boxes ? ", and `boxes` " + ShapeOf(*input.boxes)
                               : absl::StrCat(", and the number of images is ", job.scene.images),
                   HintAtOut(input, job.scene, shape));
  }
  RETURN_IF_ERROR(CheckResult(out.layout));
  if (job.scene.is_nv12) job.scene.color = MakeColorConversion(how);
  SetCanvas(out, how, job);
  return job;
}

}  // namespace bufsrv::kernels
