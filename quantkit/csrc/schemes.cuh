// The policy of each number format in quantkit/schemes/. Kernels reach it as `W::Format`. It has:
//
//   kBits, kMidpoint                    the width of a code, and the zero point if none is stored
//   levels(word, j, zero)               the levels of pair j of a word (weight.cuh), exactly
//   operands(scaling, channel, word, j) that pair for the tensor cores (scaling.cuh)
//   nearest(x, lowest, highest)         gptq's rounding, as `Scheme.nearest`
//   fp8_operands                        only if its Scheme has `has_fp8_kernel`
#pragma once

#include "int4.cuh"
#include "int8.cuh"
