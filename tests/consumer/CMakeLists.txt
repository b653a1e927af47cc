# tests/suites/90-install copies this out of the checkout, beside the manual's examples.
cmake_minimum_required(VERSION 3.13)
project(consumer C CXX)
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)

find_package(adverb 99 QUIET)
if(adverb_FOUND)
  message(FATAL_ERROR "a request for a later version was accepted")
endif()

add_executable(program README-1.c)
include(lines-1.cmake)

add_executable(c-static getting-started-1.c)
target_link_libraries(c-static PRIVATE adverb::static)
add_executable(c++-shared hello.cpp)
target_link_libraries(c++-shared PRIVATE adverb::adverb)
add_executable(c++-static hello.cpp)
target_link_libraries(c++-static PRIVATE adverb::static)
