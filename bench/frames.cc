// Channels from C++: the latency to a spinning reader, and a stream beside a bare ring. It prints
// a line of JSON for bench/channels.py. With `kernels`, that is of the latency with a kernel on
// each side.
//
//   BUFSRV_ADDRESS=FOLDER frames cpu|cuda [kernels]
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <utility>

#include "bench/frame_work.h"
#include "bench/must.h"
#include "bufsrv/client.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::bench {
namespace {

constexpr int64_t kFrameBytes = kFrameWords * sizeof(uint32_t);
constexpr uint32_t kPings = 100'000;
constexpr int kMaxReaders = 4;

struct Traffic {
  int slots;
  int readers;
  uint32_t frames;
};

using bench::Must;
void Must(cudaError_t result) { Must(gpu::Check(result, "a CUDA call")); }

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Memory that later children share.
template <typename T>
T* Shared(size_t count = 1) {
  return static_cast<T*>(
      mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

// Each runs in a child, since neither CUDA nor a connection survives a fork.
void RunSides(bool gpu, const std::function<void()>& writer, int readers,
              const std::function<void(int)>& reader) {
  for (int side = 0; side <= readers; ++side) {
    if (fork() != 0) continue;
    alarm(120);
    if (gpu) Must(cudaSetDevice(0));
    side < readers ? reader(side) : writer();
    std::_Exit(0);
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) Must(absl::InternalError("one side has failed"));
  }
}

void AwaitCount(const std::atomic<uint32_t>& counter, int64_t count) {
  while (counter < count) {
  }
}

// From before Loan() until the reader has the frame's address: the median and the 99th percentile.
std::array<double, 2> Latency(Device device) {
  auto* const sent = Shared<double>(kPings);
  auto* const came = Shared<double>(kPings);
  auto* const received = Shared<std::atomic<uint32_t>>();
  const auto write = [&] {
    const Writer writer =
        Must(Must(Client::Connect()).OpenWriter("ping", 4096, {.device = device}));
    Must(writer.WaitReaders(1));
    for (uint32_t ping = 0; ping < kPings; ++ping) {
      sent[ping] = Now();
      Loan loan = Must(writer.Loan({4096}, DType::kUint8));
      if (loan.data() != nullptr) Must(std::move(loan).Publish());
      AwaitCount(*received, ping + 1);
    }
    Must(writer.Close());
  };
  const auto read = [&](int /*number*/) {
    const Reader reader = Must(Must(Client::Connect()).OpenReader("ping"));
    // A reader whose waits are this short spins.
    for (uint32_t ping = 0; ping < kPings; *received = ++ping) {
      const Frame frame = Must(reader.Recv());
      if (frame.data() != nullptr) came[ping] = Now();
    }
  };
  RunSides(device.is_gpu(), write, 1, read);
  std::transform(came, came + kPings, sent, came, std::minus());
  std::sort(came, came + kPings);
  return {came[kPings / 2], came[kPings - kPings / 100]};
}

// Both return frames a second. `next(number)` takes the frame, and queues its check.
double TimeReader(bool gpu, uint32_t frames, const std::function<void(uint32_t)>& next) {
  const uint32_t warm = frames / 10;
  double start = 0;
  for (uint32_t number = 0; number < frames; ++number) {
    next(number);
    if (number == warm && AllWereRight(gpu)) start = Now();
  }
  if (!AllWereRight(gpu)) Must(absl::InternalError("a frame was wrong"));
  return (frames - 1 - warm) / (Now() - start);
}

// That of the slowest reader.
double Rate(bool gpu, const std::function<void()>& write, int readers,
            const std::function<double(int)>& read) {
  auto* const rates = Shared<double>(readers);
  RunSides(gpu, write, readers, [&](int reader) { rates[reader] = read(reader); });
  return *std::min_element(rates, rates + readers);
}

double ChannelRate(Device device, Traffic traffic) {
  const auto write = [&] {
    const Writer writer =
        Must(Must(Client::Connect())
                 .OpenWriter("stream", kFrameBytes, {.slots = traffic.slots, .device = device}));
    Must(writer.WaitReaders(traffic.readers));
    for (uint32_t number = 0; number < traffic.frames; ++number) {
      Loan loan = Must(writer.Loan({kFrameWords}, DType::kUint32));
      Fill(device.is_gpu(), loan.data(), number);
      Must(std::move(loan).Publish());
    }
    Must(writer.Close());
  };
  const auto read = [&](int /*number*/) {
    const Reader reader = Must(Must(Client::Connect()).OpenReader("stream"));
    const double rate = TimeReader(device.is_gpu(), traffic.frames, [&](uint32_t number) {
      Verify(device.is_gpu(), Must(reader.Recv()).data(), number);
    });
    Must(reader.Close());
    return rate;
  };
  return Rate(device.is_gpu(), write, traffic.readers, read);
}

// Times frames one at a time, with a kernel on each side. Make it before the sides are forked.
class Turns {
 public:
  explicit Turns(bool gpu) : gpu_(gpu) {}

  // `send(number)` fills a frame and sends it.
  void Write(const std::function<void(uint32_t)>& send) const {
    for (uint32_t number = 0; number < kFrames; ++number) {
      moments_[number].begun = Now();
      send(number);
      moments_[number].sent = Now();
      AwaitCount(*done_, number + 1);
    }
  }

  // `take(number, use)` waits for a frame, and passes its address to `use`.
  using Use = std::function<void(const void*)>;
  void Read(const std::function<void(uint32_t, const Use&)>& take) const {
    for (uint32_t number = 0; number < kFrames; *done_ = ++number) {
      take(number, [&](const void* frame) {
        moments_[number].had = Now();
        Verify(gpu_, frame, number);
        if (gpu_) Must(cudaStreamSynchronize(nullptr));
        moments_[number].used = Now();
      });
    }
    if (!AllWereRight(gpu_)) Must(absl::InternalError("a frame was wrong"));
  }

  // Prints the medians from a frame's start until it was sent, had and used.
  void Print() const {
    const char* separator = "[";
    for (const auto step : {&Moments::sent, &Moments::had, &Moments::used}) {
      std::array<double, kFrames> times = {};
      std::transform(moments_, moments_ + kFrames, times.begin(),
                     [&](const Moments& each) { return each.*step - each.begun; });
      std::ranges::sort(times);
      std::cout << std::exchange(separator, ", ") << times[kFrames / 2];
    }
    std::cout << "]";
  }

 private:
  static constexpr uint32_t kFrames = 1000;
  struct Moments {
    double begun;
    double sent;
    double had;
    double used;
  };

  const bool gpu_;
  Moments* const moments_ = Shared<Moments>(kFrames);
  std::atomic<uint32_t>* const done_ = Shared<std::atomic<uint32_t>>();
};

// Without a `stream`, the channel follows all of a side's work, on a stream of its own.
Turns ChannelWithKernels(Device device, Stream stream) {
  const Turns turns(device.is_gpu());
  const auto write = [&] {
    const Writer writer =
        Must(Must(Client::Connect())
                 .OpenWriter("turns", kFrameBytes, {.device = device, .reset = true}));
    Must(writer.WaitReaders(1));
    turns.Write([&](uint32_t number) {
      Loan loan = Must(writer.Loan({kFrameWords}, DType::kUint32, {.stream = stream}));
      Fill(device.is_gpu(), loan.data(), number);
      Must(std::move(loan).Publish());
    });
    Must(writer.Close());
  };
  const auto read = [&](int /*number*/) {
    const Reader reader = Must(Must(Client::Connect()).OpenReader("turns"));
    turns.Read([&](uint32_t /*number*/, const Turns::Use& use) {
      use(Must(reader.Recv({.stream = stream})).data());
    });
  };
  RunSides(device.is_gpu(), write, 1, read);
  return turns;
}

// The least that works: a counter for each side in a shared page, which the GPU writes and the CPU
// spins on.
class BareRing {
 public:
  BareRing(bool gpu, int slots) : gpu_(gpu), slots_(slots) {
    if (!gpu) memory_ = Shared<uint32_t>(slots * kFrameWords);
  }

  void Write(uint32_t frames, int readers) {
    const auto await_readers = [&](int64_t count) {
      for (int reader = 0; reader < readers; ++reader) AwaitCount(page_->read[reader].count, count);
    };
    OpenForWriting();
    for (uint32_t number = 0; number < frames; ++number) {
      await_readers(int64_t{number} + 1 - slots_);
      Fill(gpu_, SlotOf(number), number);
      Post(page_->written, number + 1);
    }
    await_readers(frames);
  }

  double Read(uint32_t frames, int reader) {
    OpenForReading();
    return TimeReader(gpu_, frames, [&](uint32_t number) {
      AwaitCount(page_->written, number + 1);
      Verify(gpu_, SlotOf(number), number);
      Post(page_->read[reader].count, number + 1);
    });
  }

  Turns TakeTurns() {
    const Turns turns(gpu_);
    const auto write = [&] {
      OpenForWriting();
      turns.Write([&](uint32_t number) {
        Fill(gpu_, SlotOf(number), number);
        Post(page_->written, number + 1);
      });
    };
    const auto read = [&](int /*number*/) {
      OpenForReading();
      turns.Read([&](uint32_t number, const Turns::Use& use) {
        AwaitCount(page_->written, number + 1);
        use(SlotOf(number));
      });
    };
    RunSides(gpu_, write, 1, read);
    return turns;
  }

 private:
  struct alignas(4096) Page {
    alignas(64) std::atomic<uint32_t> written;
    struct alignas(64) Read {
      std::atomic<uint32_t> count;
    };
    std::array<Read, kMaxReaders> read;
    std::atomic<uint32_t> ready;
    cudaIpcMemHandle_t handle;
  };

  void OpenForWriting() {
    if (gpu_) {
      Must(cudaMalloc(&memory_, slots_ * kFrameBytes));
      Must(cudaIpcGetMemHandle(&page_->handle, memory_));
      Must(cudaHostRegister(page_, sizeof(Page), cudaHostRegisterMapped));
    }
    page_->ready = 1;
  }

  void OpenForReading() {
    AwaitCount(page_->ready, 1);
    if (!gpu_) return;
    Must(cudaIpcOpenMemHandle(&memory_, page_->handle, cudaIpcMemLazyEnablePeerAccess));
    Must(cudaHostRegister(page_, sizeof(Page), cudaHostRegisterMapped));
  }

  void* SlotOf(uint32_t number) const {
    return static_cast<uint32_t*>(memory_) + number % slots_ * kFrameWords;
  }

  void Post(std::atomic<uint32_t>& counter, uint32_t count) const {
    if (!gpu_) return counter.store(count);
    void* word = nullptr;
    Must(cudaHostGetDevicePointer(&word, &counter, 0));
    Must(gpu::Check(gpu::driver().stream_write_value(nullptr, reinterpret_cast<CUdeviceptr>(word),
                                                     count, CU_STREAM_WRITE_VALUE_DEFAULT),
                    "cuStreamWriteValue32"));
  }

  const bool gpu_;
  const int slots_;
  Page* const page_ = Shared<Page>();
  void* memory_ = nullptr;
};

double BareRate(bool gpu, Traffic traffic) {
  BareRing ring(gpu, traffic.slots);
  return Rate(
      gpu, [&] { ring.Write(traffic.frames, traffic.readers); }, traffic.readers,
      [&](int reader) { return ring.Read(traffic.frames, reader); });
}

void RunWithKernels(bool gpu) {
  const Device device = gpu ? Device::Cuda(0) : Device::Cpu();
  const char* separator = "[";
  for (const Turns& turns : {BareRing(gpu, 8).TakeTurns(), ChannelWithKernels(device, {}),
                             ChannelWithKernels(device, uintptr_t{0})}) {
    std::cout << std::exchange(separator, ", ");
    turns.Print();
  }
  std::cout << "]\n";
}

void Run(bool gpu) {
  const Device device = gpu ? Device::Cuda(0) : Device::Cpu();
  const uint32_t frames = gpu ? 20'000 : 2'000;
  const auto [median, slow] = Latency(device);
  std::cout << "[[" << median << ", " << slow << "]";
  for (const Traffic traffic :
       {Traffic{8, 1, frames}, {32, 1, frames}, {8, kMaxReaders, frames / 4}}) {
    // They take turns, and the median of each counts.
    std::array<double, 3> channel = {};
    std::array<double, 3> bare = {};
    for (size_t round = 0; round < channel.size(); ++round) {
      channel[round] = ChannelRate(device, traffic);
      bare[round] = BareRate(gpu, traffic);
    }
    std::ranges::sort(channel);
    std::ranges::sort(bare);
    std::cout << ", [" << traffic.slots << ", " << traffic.readers << ", " << channel[1] << ", "
              << bare[1] << "]";
  }
  std::cout << "]\n";
}

}  // namespace
}  // namespace bufsrv::bench

int main(int argc, char** argv) {
  const bool gpu = argc > 1 && std::string(argv[1]) != "cpu";
  argc > 2 ? bufsrv::bench::RunWithKernels(gpu) : bufsrv::bench::Run(gpu);
}
