// AVX-512 with VNNI, and AMX's tiles of bytes. simd.h says what each name must do.
#pragma once

#include "simd/avx512.h"
