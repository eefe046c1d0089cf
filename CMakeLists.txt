cmake_minimum_required(VERSION 3.18)
project(headrace LANGUAGES CXX)

set(HEADRACE_KERNELS all CACHE STRING "The instruction sets to build: all, native (this machine's best), or one by name")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
if(SKBUILD)
  include(cmake/notices.cmake)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)

# Each instruction set gets a whole module, so that no code built for one can be linked into another's path.
function(add_kernels name)
  set(module _kernels_${name})
  nanobind_add_module(${module} NOMINSIZE NOSTRIP NB_DOMAIN headrace_${name} ${sources})
  target_include_directories(${module} PRIVATE csrc)
  target_compile_definitions(${module} PRIVATE HEADRACE_MODULE=${module} HEADRACE_SIMD_HEADER="simd/${name}.h")
  # A fused multiply-add that the compiler chose could differ between tile shapes, and so between batches.
  target_compile_options(${module} PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra ${ARGN})
  # Reading these takes most of a small file's time.
  target_precompile_headers(${module} PRIVATE csrc/simd/simd.h <algorithm> <chrono> <cmath> <condition_variable> <thread> <vector>)
  target_link_libraries(${module} PRIVATE Threads::Threads)
  install(TARGETS ${module} LIBRARY DESTINATION headrace/backends/cpu)
endfunction()

set(sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND sets avx2 avx512)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni knows_avxvnni)  # GCC 11 and Clang 12 brought it, and AMX too
  if(knows_avxvnni)
    list(APPEND sets avxvnni amx)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND sets neon)
endif()
set(avx2_flags -mavx2 -mfma -mf16c -mtune=haswell)
set(avxvnni_flags -mavx2 -mfma -mf16c -mavxvnni -mtune=skylake)
set(avx512_flags -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # version 12 warns about its own header
  list(APPEND avx512_flags -Wno-uninitialized -Wno-maybe-uninitialized)
endif()
set(amx_flags ${avx512_flags} -mamx-tile -mamx-int8)
set(neon_flags -march=armv8.2-a+dotprod)

if(HEADRACE_KERNELS STREQUAL "native")
  try_run(status compiled ${CMAKE_BINARY_DIR}/probe ${CMAKE_SOURCE_DIR}/cmake/list_instruction_sets.cpp
          RUN_OUTPUT_VARIABLE supported)
  if(NOT compiled OR NOT status EQUAL 0)
    message(FATAL_ERROR "This machine's instruction set could not be found; set HEADRACE_KERNELS to all")
  endif()
  list(JOIN sets "|" any_set)
  list(FILTER supported INCLUDE REGEX "^(${any_set})$")
  list(GET supported 0 sets)
elseif(HEADRACE_KERNELS IN_LIST sets)
  set(sets ${HEADRACE_KERNELS})
elseif(NOT HEADRACE_KERNELS STREQUAL "all")
  message(FATAL_ERROR "There are no kernels named ${HEADRACE_KERNELS}, only ${sets}")
endif()

foreach(name IN LISTS sets)
  add_kernels(${name} ${${name}_flags})
endforeach()
if(NOT "portable" IN_LIST sets)
  nanobind_add_module(_cpu_features NOMINSIZE NOSTRIP NB_DOMAIN headrace_features cmake/cpu_features_module.cpp)
  install(TARGETS _cpu_features LIBRARY DESTINATION headrace/backends/cpu)
endif()
