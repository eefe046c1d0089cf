cmake_minimum_required(VERSION 3.18)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)

# Each instruction set gets a whole module, so that no code built for one can be linked into another's path.
function(add_kernels name)
  set(module _kernels_${name})
  nanobind_add_module(${module} NOMINSIZE NOSTRIP NB_DOMAIN headrace_${name} ${sources})
  target_include_directories(${module} PRIVATE csrc)
  target_compile_definitions(${module} PRIVATE HEADRACE_MODULE=${module} HEADRACE_SIMD_HEADER="simd/${name}.h")
  # A fused multiply-add that the compiler chose could differ between tile shapes, and so between batches.
  target_compile_options(${module} PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra ${ARGN})
  target_link_libraries(${module} PRIVATE Threads::Threads)
  install(TARGETS ${module} LIBRARY DESTINATION headrace/backends/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
