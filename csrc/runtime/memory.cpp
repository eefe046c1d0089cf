#include "runtime/memory.h"

#include <sys/mman.h>

#include <new>

namespace headrace {
namespace {

// Linux puts a mapping on a huge page's boundary only if its length is a whole number of them.
size_t mapped_size(size_t size) { return size < kHugePage ? size : round_up(size, kHugePage); }

}  // namespace

Mapping::Mapping(size_t size, [[maybe_unused]] bool huge_pages) : size_(size) {
  require(size > 0, "cannot map 0 bytes");
  void* address =
      mmap(nullptr, mapped_size(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(address);
#ifdef MADV_HUGEPAGE
  if (huge_pages) madvise(address, mapped_size(size), MADV_HUGEPAGE);
#endif
}

Mapping::~Mapping() { munmap(data_, mapped_size(size_)); }

uint8_t* Arena::allocate(size_t size) {
  require(size <= memory_.size() - used_, "the arena is full");
  used_ += size;
  return memory_.data() + used_ - size;
}

Buffer::Buffer(int rows, int width)
    : rows_(rows), width_(width), memory_(rows > 0 && width > 0 ? rows * stride() * sizeof(float) : 0, false) {}

}  // namespace headrace
