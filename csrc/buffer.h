// A kernel's workspace, on any device.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <stdexcept>

namespace fulmen {

// Uninitialised room for the product of the extents.
template <class T, std::shared_ptr<void> (*Allocate)(int64_t bytes)>
class BasicBuffer {
 public:
  BasicBuffer() = default;
  BasicBuffer(std::initializer_list<int64_t> extents) {
    int64_t bytes = sizeof(T);
    for (const int64_t extent : extents) {
      if (static_cast<double>(bytes) * extent >= 0x1p62) {
        throw std::runtime_error("fulmen: a workspace is too large");
      }
      bytes *= extent;
    }
    memory_ = Allocate(bytes);
  }

  T* data() const { return static_cast<T*>(memory_.get()); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace fulmen
