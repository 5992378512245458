// The policy of quantkit/schemes/int5.py.
#pragma once

#include "planes.cuh"

namespace quantkit {

struct Int5 : Planes<Int5, 5> {};

}  // namespace quantkit
