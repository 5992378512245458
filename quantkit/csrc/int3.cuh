// The policy of quantkit/schemes/int3.py.
#pragma once

#include "planes.cuh"

namespace quantkit {

struct Int3 : Planes<Int3, 3> {};

}  // namespace quantkit
