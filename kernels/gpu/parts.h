// The pieces that the kernels are made of.
//
// A kernel is a class with two steps, Prepare() and Finish(), and a barrier between them. They are
// plain functions of a Thread, so tests run the same code on the CPU, under AddressSanitizer.
#ifndef BUFSRV_KERNELS_GPU_PARTS_H_
#define BUFSRV_KERNELS_GPU_PARTS_H_

#include "kernels/gpu/params.h"

namespace bufsrv::kernels {

struct Thread {
  uint32_t index;
  uint32_t count;  // in its block
  uint32_t block;
  uint32_t item;
  std::byte* shared;  // starts with kInlineTableBytes for the table
};

// An element's two addresses, and its position.
struct Place {
  const std::byte* src;
  std::byte* dst;
  uint32_t position;
};

BUFSRV_INLINE Place Origin(const Common& common, const Thread& thread) {
  if (common.item_src == nullptr) return {common.src, common.dst, 0};
  return {common.src + common.item_src[thread.item], common.dst + common.item_dst * thread.item, 0};
}

// Moves each place to the cell of the grid that its index names.
template <int kCount>
BUFSRV_INLINE void Locate(const Grid& grid, uint32_t* indices, Place* places) {
  BUFSRV_ROLLED
  for (int dim = 0; dim < grid.rank; ++dim) {
    const Grid::Axis& axis = grid.axes[dim];
    BUFSRV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const uint32_t index = axis.size.Split(indices[i]);
      places[i].src += axis.src * index;
      places[i].dst += axis.dst * index;
      places[i].position += axis.position * index;
    }
  }
}

// Each hexadecimal digit of `places` picks one of the eight bytes.
BUFSRV_INLINE uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t places) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, places);
#else
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) {
    picked |= ((low | uint64_t{high} << 32) >> (places >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  }
  return picked;
#endif
}

// Puts elements of kSize bytes side by side, up to kBytes.
template <int kSize, int kBytes>
BUFSRV_INLINE uint32_t Join(const uint32_t* words) {
  if constexpr (kBytes == kSize) {
    return words[0];
  } else {
    const uint32_t low = Join<kSize, kBytes / 2>(words);
    const uint32_t high = Join<kSize, kBytes / 2>(words + kBytes / 2 / kSize);
    return PickBytes(low, high, kBytes == 2 ? 0x40 : 0x5410);
  }
}

// The word that starts `bits` modulo 32 into `low`, and goes on in `high`.
BUFSRV_INLINE uint32_t ShiftDown(uint32_t low, uint32_t high, uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __funnelshift_r(low, high, bits);
#else
  return static_cast<uint32_t>((low | uint64_t{high} << 32) >> bits % 32);
#endif
}

template <int kBytes>
struct alignas(kBytes) Vector {
  using Unit = Word<(kBytes < 4 ? kBytes : 4)>;
  static constexpr int kUnits = kBytes / sizeof(Unit);

  template <int kSize>
  BUFSRV_INLINE void Unpack(Register<kSize>* words) const {
    BUFSRV_UNROLL
    for (int i = 0; i < kBytes / kSize; ++i) {
      if constexpr (kSize == 8) {
        words[i] = units[2 * i] | uint64_t{units[2 * i + 1]} << 32;
      } else {
        words[i] = static_cast<Word<kSize>>(units[i * kSize / 4] >> (i * kSize % 4 * 8));
      }
    }
  }

  template <int kSize>
  static BUFSRV_INLINE Vector Pack(const Register<kSize>* words) {
    Vector vector;
    BUFSRV_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      if constexpr (kSize == 8) {
        vector.units[i] = static_cast<Unit>(words[i / 2] >> (i % 2 * 32));
      } else {
        vector.units[i] = static_cast<Unit>(Join<kSize, sizeof(Unit)>(words + i * 4 / kSize));
      }
    }
    return vector;
  }

  // The bytes that start `skip` bytes into `low` and go on in `high`.
  static BUFSRV_INLINE Vector Straddle(const Vector& low, const Vector& high, uint32_t skip) {
    Unit both[2 * kUnits];
    BUFSRV_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      both[i] = low.units[i];
      both[kUnits + i] = high.units[i];
    }
    BUFSRV_UNROLL
    for (int hop = kUnits / 2; hop > 0; hop /= 2) {
      BUFSRV_UNROLL
      for (int i = 0; i < kUnits + hop; ++i) {
        both[i] = (skip & 4 * hop) != 0 ? both[i + hop] : both[i];
      }
    }
    Vector vector;
    BUFSRV_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      const uint64_t pair = both[i] | uint64_t{both[i + 1]} << (8 * sizeof(Unit));
      vector.units[i] = static_cast<Unit>(pair >> (skip % 4 * 8));
    }
    return vector;
  }

  Unit units[kUnits];
};

// Tells the compiler that an address is in device memory, and moves a vector in one instruction.
template <typename T>
BUFSRV_INLINE T LoadGlobal(const std::byte* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
  if constexpr (sizeof(T) == 16) return BitCast<T>(*reinterpret_cast<const uint4*>(address));
  if constexpr (sizeof(T) == 8) return BitCast<T>(*reinterpret_cast<const uint2*>(address));
#endif
  return *reinterpret_cast<const T*>(address);
}

template <typename T>
BUFSRV_INLINE void StoreGlobal(std::byte* address, const T& value) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
  if constexpr (sizeof(T) >= 8) {
    using Native = std::conditional_t<sizeof(T) == 16, uint4, uint2>;
    *reinterpret_cast<Native*>(address) = BitCast<Native>(value);
    return;
  }
#endif
  *reinterpret_cast<T*>(address) = value;
}

// Starts an asynchronous copy of an aligned vector from device memory to shared memory. It needs no
// register, so a thread can have many in flight.
BUFSRV_INLINE void CopyToShared(const std::byte* src, std::byte* shared,
                                [[maybe_unused]] TileLoad load = TileLoad::kPlain) {
#if __CUDA_ARCH__ >= 800
  const auto offset = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if (load == TileLoad::kThroughL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(offset), "l"(src) : "memory");
  } else if (load == TileLoad::kPrefetching) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(offset), "l"(src)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(offset), "l"(src) : "memory");
  }
#else
  *reinterpret_cast<Vector<kVectorBytes>*>(shared) = LoadGlobal<Vector<kVectorBytes>>(src);
#endif
}

// Waits for the copies that this thread has started.
BUFSRV_INLINE void AwaitCopiesToShared() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Returns `value` through an optimization barrier, so that the compiler keeps it in a register and
// does not recompute it in each iteration of a loop.
template <typename T>
BUFSRV_INLINE T Kept(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

// `address + index * stride`, in one instruction.
template <typename Byte>
BUFSRV_INLINE Byte* Advance(Byte* address, int32_t index, int32_t stride) {
#ifdef __CUDA_ARCH__
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(index), "r"(stride));
  return address;
#else
  return address + int64_t{index} * stride;
#endif
}

BUFSRV_INLINE uint32_t LowBits(const std::byte* address) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address));
}

// The bytes that may be read. An aligned vector at either end of an array reaches past them.
struct Readable {
  BUFSRV_INLINE Readable(const std::byte* begin, const std::byte* end) : begin(begin), end(end) {}
  BUFSRV_INLINE Readable(const Common& common, const Place& origin)
      : Readable(origin.src + common.src_begin, origin.src + common.src_end) {}

  BUFSRV_INLINE bool Covers(const std::byte* address, int bytes) const {
    return address >= begin && address + bytes <= end;
  }

  const std::byte* begin;
  const std::byte* end;
};

// Reads a vector's readable bytes, and zeroes the rest. Rarely run, so optimized for size.
template <int kBytes>
BUFSRV_INLINE Vector<kBytes> LoadEdge(const std::byte* address, const Readable& readable) {
  Vector<kBytes> vector = {};
  BUFSRV_ROLLED
  for (int i = 0; i < kBytes; ++i) {
    Vector<kBytes> next = {};
    if (readable.Covers(address + i, 1)) next.units[0] = LoadGlobal<uint8_t>(address + i);
    vector = Vector<kBytes>::Straddle(vector, next, 1);
  }
  return vector;
}

BUFSRV_INLINE bool IsWithinRow(int first, int count, uint32_t length) {
  return first >= 0 && static_cast<uint32_t>(first + count) <= length;
}

// Stores kCount elements at `address`, which is element `first` of a row. Skips elements outside
// the row.
template <int kCount, int kSize>
BUFSRV_INLINE void StoreWithinRow(std::byte* address, const Register<kSize>* words, int first,
                                  uint32_t length) {
  if (IsWithinRow(first, kCount, length)) {
    return StoreGlobal(address, Vector<kCount * kSize>::template Pack<kSize>(words));
  }
  BUFSRV_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (static_cast<uint32_t>(first + i) < length) {
      StoreGlobal(address + i * kSize, static_cast<Word<kSize>>(words[i]));
    }
  }
}

// Calls `visit` with a null pointer to the version of `Kernel` that does `cast`.
template <template <int, int, bool> class Kernel, typename Visit>
void WithKernel(const Cast& cast, Visit visit) {
  WithSize(cast.from_size, [&](auto from) {
    constexpr int kFrom = decltype(from)::value;
    if (cast.via == Cast::Via::kBits) {
      return visit(static_cast<Kernel<kFrom, kFrom, true>*>(nullptr));
    }
    WithSize(cast.to_size, [&](auto to) {
      visit(static_cast<Kernel<kFrom, decltype(to)::value, false>*>(nullptr));
    });
  });
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_PARTS_H_
