// A syntax-only build as C++ for OpenCL, the clang mode that keeps address spaces apart as Metal does.
// Member functions there accept objects in any space but `__constant`, so MSL's `constant` is `__global`.
#pragma once

#define MSL_CHECK
#define MSL_CONSTANT __global
#define MSL_DEVICE __attribute__((address_space(101)))
#ifndef MSL_THREAD
#define MSL_THREAD __private
#endif
#define MSL_THREADGROUP __attribute__((address_space(103)))
#define MSL_THREADGROUP_VARIABLE(name, type) MSL_THREADGROUP type& name = *(MSL_THREADGROUP type*)0
#define MSL_PRINT(format, ...)

// Keywords in OpenCL, but plain names in MSL.
#define generic generic_
#define global global_
#define half half_
#define local local_
#define pipe pipe_
#define read_only read_only_
#define read_write read_write_
#define write_only write_only_

#include "one_lane.h"
