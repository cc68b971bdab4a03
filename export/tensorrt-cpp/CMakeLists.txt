cmake_minimum_required(VERSION 3.18)
project(engine_detect CXX)

find_package(CUDAToolkit REQUIRED)
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TENSORRT_ROOT} PATH_SUFFIXES include REQUIRED)
find_library(TENSORRT_LIBRARY nvinfer HINTS ${TENSORRT_ROOT} PATH_SUFFIXES lib REQUIRED)

add_executable(engine-detect main.cpp)
target_compile_features(engine-detect PRIVATE cxx_std_17)
target_include_directories(engine-detect SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR})
target_link_libraries(engine-detect PRIVATE ${TENSORRT_LIBRARY} CUDA::cudart_static)
