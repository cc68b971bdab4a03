cmake_minimum_required(VERSION 3.18)
project(station LANGUAGES CXX)

find_package(grpedge 0.1 REQUIRED)

add_executable(station station.cpp)
target_link_libraries(station PRIVATE grpedge::grpedge)
