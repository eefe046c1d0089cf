#include "runtime/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>

namespace headrace {
namespace {

#ifdef __SANITIZE_ADDRESS__  // ASan sees overruns only on the heap

void* map(size_t size, bool) {
  void* address = nullptr;
  return posix_memalign(&address, 64, size) == 0 ? std::memset(address, 0, size) : nullptr;
}

void unmap(void* address, size_t) { std::free(address); }

#else

// Linux puts a mapping on a huge page's boundary only if its length is a whole number of them.
size_t mapped_size(size_t size) { return size < kHugePage ? size : round_up(size, kHugePage); }

void* map(size_t size, [[maybe_unused]] bool huge_pages) {
  void* address =
      mmap(nullptr, mapped_size(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  if (huge_pages) madvise(address, mapped_size(size), MADV_HUGEPAGE);
#endif
  return address;
}

void unmap(void* address, size_t size) { munmap(address, mapped_size(size)); }

#endif

}  // namespace

Mapping::Mapping(size_t size, bool huge_pages) : size_(size) {
  require(size > 0, "cannot map 0 bytes");
  data_ = static_cast<uint8_t*>(map(size, huge_pages));
  if (!data_) throw std::bad_alloc();
}

Mapping::~Mapping() { unmap(data_, size_); }

uint8_t* Arena::allocate(size_t size) {
  require(size <= memory_.size() - used_, "the arena is full");
  used_ += size;
  return memory_.data() + used_ - size;
}

Buffer::Buffer(int rows, int width)
    : rows_(rows), width_(width), memory_(rows > 0 && width > 0 ? rows * stride() * sizeof(float) : 0, false) {}

}  // namespace headrace
