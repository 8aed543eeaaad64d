find_package(fmt REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 REQUIRED)

deepnorm_library(theory FOLDERS theory PRIVATE fmt::fmt)
deepnorm_library(formats FOLDERS formats PUBLIC deepnorm::theory
                 PRIVATE fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# The installed commands need no data folder.
set(families_file ${PROJECT_SOURCE_DIR}/data/model_families.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${families_file})
file(READ ${families_file} model_families)
configure_file(formats/model_families.cpp.in model_families.cpp @ONLY)
target_sources(deepnorm_formats PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/model_families.cpp)
if(NOT DEEPNORM_SANITIZE)
  # Every byte of a checkpoint passes through this file's loop.
  set_source_files_properties(formats/moments.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
deepnorm_library(audit FOLDERS audit PUBLIC deepnorm::formats PRIVATE fmt::fmt)

deepnorm_library(cli FOLDERS cli PUBLIC deepnorm::audit fmt::fmt PRIVATE CLI11::CLI11)
deepnorm_library(calc FOLDERS cli/calc PUBLIC deepnorm::cli)
add_executable(deepnorm-calc cli/calc/main.cpp)
target_link_libraries(deepnorm-calc PRIVATE deepnorm::calc)
deepnorm_configure(deepnorm-calc)
