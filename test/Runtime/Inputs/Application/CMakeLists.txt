cmake_minimum_required(VERSION 3.22)
project(application C)

find_package(gemmc 0.1 REQUIRED)
add_executable(application ../Launch.c)
target_link_libraries(application PRIVATE gemmc::runtime)
