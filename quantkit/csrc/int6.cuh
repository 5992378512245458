// The policy of quantkit/schemes/int6.py.
#pragma once

#include "planes.cuh"

namespace quantkit {

struct Int6 : Planes<Int6, 6> {};

}  // namespace quantkit
