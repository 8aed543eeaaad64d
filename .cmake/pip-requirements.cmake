# pip cannot fetch C++ libraries, so a missing one gets the command that does.
foreach(library fmt nlohmann_json tomlplusplus yaml-cpp Eigen3 hwy CLI11)
  find_package(${library} QUIET)
  if(NOT ${library}_FOUND)
    message(FATAL_ERROR "deepnorm needs ${library} to build. Run one of these first:\n"
      "  sudo apt-get install libeigen3-dev libcli11-dev nlohmann-json3-dev libhwy-dev libfmt-dev "
      "libyaml-cpp-dev libtomlplusplus-dev\n"
      "  conda install -c conda-forge cxx-compiler eigen cli11 nlohmann_json libhwy fmt yaml-cpp "
      "tomlplusplus")
  endif()
endforeach()
