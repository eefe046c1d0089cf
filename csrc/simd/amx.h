// AVX-512 with VNNI, and AMX's tiles of bytes. simd.h says what each name must do.
#pragma once

#define HEADRACE_MATRIX_TILES
#include "simd/avx512.h"
