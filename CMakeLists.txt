cmake_minimum_required(VERSION 3.22)

file(STRINGS include/deepnorm/version.hpp version_line REGEX "version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(deepnorm VERSION ${version} LANGUAGES CXX
        DESCRIPTION "Derives DeepNorm's constants and measures the bound on a training step")

option(DEEPNORM_TESTS "Build the tests and the benchmark" ${PROJECT_IS_TOP_LEVEL})
set(DEEPNORM_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if there is a toolkit")
option(DEEPNORM_WERROR "Treat warnings as errors" OFF)
option(DEEPNORM_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

include(.cmake/cuda.cmake)
include(.cmake/targets.cmake)
add_subdirectory(src)
if(DEEPNORM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
