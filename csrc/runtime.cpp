// The runtime as one translation unit, for CMake and setup.py alike. That is quicker to compile than its parts.
#include "runtime/c_interface.cpp"
#include "runtime/context.cpp"
#include "runtime/detector.cpp"
#include "runtime/executor.cpp"
#include "runtime/frames.cpp"
#include "runtime/program.cpp"
#include "runtime/self_test.cpp"
#include "runtime/session.cpp"

// Last, so that the macros of windows.h reach nothing else.
#include "runtime/driver.cpp"
