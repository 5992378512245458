// The policy of each number format in quantkit/schemes/. Kernels reach it as `W::Format`. It has
// the members of `OnePlane` (scaling.cuh), and:
//
//   levels(word, j, zero)               the levels of pair j of a word (weight.cuh), exactly
//   operands(scaling, channel, word, j) that pair for the tensor cores (scaling.cuh)
//   nearest(x, lowest, highest)         gptq's rounding, as `Scheme.nearest`
//   scale, scales                       only if its scales are bytes: a float, and a `Scaling`'s
//   factor                              only with kTensorScale
//   fp8_operands                        only if its Scheme has `has_fp8_kernel`
#pragma once

#include "int3.cuh"
#include "int4.cuh"
#include "int5.cuh"
#include "int6.cuh"
#include "int8.cuh"
#include "mxfp4.cuh"
#include "nl4.cuh"
#include "nvfp4.cuh"
